"""Credit rules that read an environment's own steps: its state keys, or its attempts."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import ClassVar

from pydantic import Field

from driftline.derive.credit import (
    Advantages,
    Rollout,
    returns_to_go,
    standardised_together,
)
from driftline.derive.credit.baselines import RewardRule, leaving_one_out


class Gagpo(RewardRule):
    """GAGPO: generalised advantage estimation, where V(s) is the mean return of all visits to s."""

    reads_steps: ClassVar[bool] = True

    gamma: float = Field(default=0.95, ge=0, le=1)
    trace_decay: float = Field(default=0.8, ge=0, le=1)

    def advantages(self, group: Sequence[Rollout]) -> Advantages:
        rewards = [one.rewards(self.scorer) for one in group]
        visits = defaultdict[str, list[float]](list)
        for one, own in zip(group, rewards, strict=True):
            for state, total in zip(_states(one), returns_to_go(own, self.gamma), strict=True):
                visits[state].append(total)
        value = {state: fmean(totals) for state, totals in visits.items()}
        estimates: list[list[float]] = []
        for one, own in zip(group, rewards, strict=True):
            values = [*map(value.__getitem__, _states(one)), 0.0]
            errors = [r + self.gamma * values[t + 1] - values[t] for t, r in enumerate(own)]
            estimates.append(returns_to_go(errors, self.gamma * self.trace_decay))
        # Rounded, or standardising would blow floating-point noise up into a signal.
        return standardised_together([[round(one, 12) for one in own] for own in estimates])

    def counts(self, group: Sequence[Rollout]) -> dict[str, int]:
        turns = defaultdict[str, set[str]](set)
        for one in group:
            for state, node in zip(_states(one), one.nodes, strict=True):
                turns[state].add(node)
        return {"turns_in_shared_states": sum(len(own) for own in turns.values() if len(own) > 1)}


class MrSearch(RewardRule):
    """MR-Search: each attempt's score less the other rollouts' at that attempt, summed onwards."""

    reads_steps: ClassVar[bool] = True

    gamma: float = Field(default=1.0, ge=0, le=1)

    def advantages(self, group: Sequence[Rollout]) -> Advantages:
        ends = [[step.turn for step in one.steps if step.reward is not None] for one in group]
        scores = [
            [one.rewards(self.scorer)[turn - 1] for turn in own]
            for one, own in zip(group, ends, strict=True)
        ]
        found: list[list[float | None]] = []
        for one, own, gaps in zip(group, ends, leaving_one_out(scores), strict=True):
            # A reflection belongs to the attempt after it. One that a limit cut short has no score.
            credit = [*returns_to_go(gaps, self.gamma), None]
            found.append([credit[sum(end < turn.turn for end in own)] for turn in one.turns])
        return found


def _states(rollout: Rollout) -> list[str]:
    """Each turn's state key. A turn that has none is in a state of its own."""
    keys = {step.turn: f"key {step.state_key}" for step in rollout.steps if step.state_key}
    return [
        keys.get(turn.turn, node) for turn, node in zip(rollout.turns, rollout.nodes, strict=True)
    ]
