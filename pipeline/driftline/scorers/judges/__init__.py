"""Judges: scorers that ask a model. Their scores are model-labelled."""
