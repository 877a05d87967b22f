"""Environments whose feedback is written by a second model, the partner."""
