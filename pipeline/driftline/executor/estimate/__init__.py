"""Predicts the tokens, memory and time of each stage, from a recipe and its models' configs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StageEstimate:
    stage: str
    tokens: int
    """At most, over all rounds."""
    memory_gb: float
    """On the fullest GPU, or without one, in main memory."""
    fits: bool
    seconds: float
