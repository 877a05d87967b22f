"""The policy model: loading and saving it, tokenising its dialogues, and sampling from it."""
