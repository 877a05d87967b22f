"""The policy: which model it is, how its dialogues become tokens, and how it is loaded."""
