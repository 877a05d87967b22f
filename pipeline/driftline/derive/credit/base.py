"""The interface of a credit rule, and the arithmetic that the rules share."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean, stdev
from typing import ClassVar

from driftline.core.plugins import Plugin
from driftline.core.records import Turn, Verdict

Advantages = Sequence[Sequence[float | None]]
"""For each rollout, one for each turn. None leaves the turn out."""


@dataclass(frozen=True)
class Rollout:
    """A scored trajectory. None of the scores that the rule reads has failed."""

    turns: Sequence[Turn]
    nodes: Sequence[str]
    """A name for each turn, which is the same in all the branches that share it."""
    scores: Mapping[str, Mapping[int | None, Verdict]]
    """By scorer and turn, with the whole under None."""
    outcome_scorer: str
    total_return: float
    opening: str | None = None
    """Names what its first turn follows, where that can differ within a task, as in logs."""

    @property
    def outcome(self) -> float:
        return self.scores[self.outcome_scorer][None].value or 0.0

    def rewards(self, scorer: str | None = None) -> list[float]:
        """By turn, with 0 for an unscored one. A score of the whole alone goes to the last."""
        verdicts = self.scores[scorer or self.outcome_scorer]
        if len(verdicts) == 1:
            verdicts = {len(self.turns): verdicts[None]}
        found = (verdicts.get(turn.turn) for turn in self.turns)
        return [verdict.value or 0.0 if verdict else 0.0 for verdict in found]


class CreditRule(Plugin):
    reads_a_probe: ClassVar[bool] = False
    reads_the_return: ClassVar[bool] = False

    @abstractmethod
    def advantages(self, group: Sequence[Rollout]) -> Advantages:
        """`group` holds the rollouts of one task."""

    def reads(self) -> list[str]:
        """The scorers that it needs beside the reward's."""
        return []


def standardised(values: Sequence[float]) -> list[float]:
    """(x - mean) / (sample deviation + 1e-6). One value alone gives no comparison, and so 0."""
    if len(set(values)) < 2:
        return [0.0] * len(values)
    mean, spread = fmean(values), stdev(values) + 1e-6
    return [(value - mean) / spread for value in values]


def returns_to_go(rewards: Sequence[float], gamma: float) -> list[float]:
    return list(accumulate(reversed(rewards), lambda later, now: now + gamma * later))[::-1]
