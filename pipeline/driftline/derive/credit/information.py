"""Credit rules that reward a turn for making the gold answer likelier, as `gold_probe` measures.

Probe k follows the k-th observation, so T turns have the probes 0 to T - 1, and turn k lies between
the probes k - 1 and k.
"""

import json
import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import ClassVar, Literal

from pydantic import Field

from driftline.core.records import Verdict
from driftline.derive.credit import (
    Advantages,
    Rollout,
    returns_to_go,
    standardised,
    standardised_together,
)
from driftline.derive.credit.baselines import RewardRule


class _ProbeRule(RewardRule):
    reads_a_probe: ClassVar[bool] = True

    scorer: str = "probe"

    def _probes(self, rollout: Rollout) -> list[Verdict]:
        return [rollout.scores[self.scorer][k] for k in range(len(rollout.turns))]

    def _logprobs(self, rollout: Rollout) -> list[float]:
        return [probe.value or 0.0 for probe in self._probes(rollout)]


class Igpo(_ProbeRule):
    """IGPO: each turn's gain in probability and the outcome, z-scored jointly, as returns-to-go."""

    gamma: float = Field(default=1.0, ge=0, le=1)

    def advantages(self, group: Sequence[Rollout]) -> Advantages:
        rewards = [
            [*(math.exp(b) - math.exp(a) for a, b in pairwise(self._logprobs(one))), one.outcome]
            for one in group
        ]
        return [returns_to_go(own, self.gamma) for own in standardised_together(rewards)]


class Tips(_ProbeRule):
    """TIPS: G_t = R + alpha (Phi_last - Phi_{t-1}). The task's mean G_1 replaces the critic."""

    alpha: float = Field(default=0.02, ge=0)
    tokens: Literal["mean", "sum"] = "mean"
    final_potential: Literal["zero", "last"] = "zero"

    def advantages(self, group: Sequence[Rollout]) -> Advantages:
        returns = []
        for one in group:
            potentials = list(map(self._potential, self._probes(one)))
            last = potentials[-1] if self.final_potential == "last" else 0.0
            returns.append([one.outcome + self.alpha * (last - before) for before in potentials])
        baseline = fmean(own[0] for own in returns)
        return [[value - baseline for value in own] for own in returns]

    def _potential(self, probe: Verdict) -> float:
        forms = json.loads(probe.detail or "[]")
        values = [f["logprob"] * (f["tokens"] if self.tokens == "sum" else 1) for f in forms]
        most: float = max(values)
        return most + math.log(sum(math.exp(value - most) for value in values))


class Trace(_ProbeRule):
    """TRACE: A_k = z(R) + weight * c_k, where c_k averages how the next turns shrink the gap."""

    weight: float = Field(default=0.2, ge=0)
    offset: float = Field(default=0.1, gt=0)
    horizon: int = Field(default=3, ge=1)
    gamma: float = Field(default=0.8, gt=0, le=1)
    outcome_weight: float = Field(default=2.0, ge=0)

    def advantages(self, group: Sequence[Rollout]) -> Advantages:
        outcomes = standardised([one.outcome for one in group])
        return list(map(self._turn_advantages, group, outcomes))

    def _turn_advantages(self, rollout: Rollout, outcome: float) -> list[float]:
        gaps = [self.offset - logprob for logprob in self._logprobs(rollout)]
        gains = [math.log(before / after) for before, after in pairwise(gaps)]
        advantages = []
        for k in range(len(gains)):
            ahead = gains[k : k + self.horizon]
            credit = fmean(ahead, [self.gamma**i for i in range(len(ahead))])
            if (left := len(gains) - k) <= self.horizon:
                credit += self.outcome_weight * self.gamma**left * outcome
            advantages.append(outcome + self.weight * credit)
        return [*advantages, outcome]
