"""Training on a schedule: a candidate replaces the champion only if it passes a gate."""
