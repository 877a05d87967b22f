"""Playing tasks against an environment, for training data and for evaluation alike."""
