"""Training on a schedule: a candidate model replaces the champion only if it passes a gate."""
