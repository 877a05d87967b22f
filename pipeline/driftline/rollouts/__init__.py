"""Rollouts: sampling a policy's dialogues with an environment, for training and evaluation."""
