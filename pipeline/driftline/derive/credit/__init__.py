"""Credit assignment: rules that turn the scores of a task's rollouts into per-turn advantages."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean, stdev
from typing import Annotated, ClassVar

from driftline.core.plugins import Plugin, by_kind
from driftline.core.records import Step, Turn, Verdict

Advantages = Sequence[Sequence[float | None]]
"""An advantage for each turn of each rollout. None leaves that turn out of training."""


@dataclass(frozen=True)
class Rollout:
    """A scored trajectory. None of the scores that the rule reads has failed."""

    turns: Sequence[Turn]
    nodes: Sequence[str]
    """An id for each turn. Branches that share a turn give it the same id."""
    scores: Mapping[str, Mapping[int | None, Verdict]]
    """Verdicts by scorer and turn. The key None holds that of the whole trajectory."""
    outcome_scorer: str
    total_return: float
    opening: str | None = None
    """Identifies the messages before the first turn, which in logs can differ within a task."""
    steps: Sequence[Step] = ()
    """The environment's own reward and state key, for each turn that has either."""

    @property
    def outcome(self) -> float:
        return self.scores[self.outcome_scorer][None].value or 0.0

    def rewards(self, scorer: str | None = None) -> list[float]:
        """Each turn's score, or 0 if it has none. A trajectory-only score goes to the last turn."""
        verdicts = self.scores[scorer or self.outcome_scorer]
        if len(verdicts) == 1:
            verdicts = {len(self.turns): verdicts[None]}
        found = (verdicts.get(turn.turn) for turn in self.turns)
        return [verdict.value or 0.0 if verdict else 0.0 for verdict in found]


class CreditRule(Plugin):
    reads_a_probe: ClassVar[bool] = False
    probe_kind: ClassVar[str] = "gold_probe"
    reads_the_return: ClassVar[bool] = False
    reads_steps: ClassVar[bool] = False

    @abstractmethod
    def advantages(self, group: Sequence[Rollout]) -> Advantages:
        """Computes the advantage of every turn. `group` holds the rollouts of one task."""

    def reads(self) -> list[str]:
        """The names of the scorers that the rule needs besides those of the reward."""
        return []

    def counts(self, group: Sequence[Rollout]) -> dict[str, int]:
        """What the stage should count of a group, by name."""
        return {}


def standardised(values: Sequence[float]) -> list[float]:
    """Z-scores: (x - mean) / (sample deviation + 1e-6). Constant values give 0."""
    if len(set(values)) < 2:
        return [0.0] * len(values)
    mean, spread = fmean(values), stdev(values) + 1e-6
    return [(value - mean) / spread for value in values]


def standardised_together(rows: Sequence[Sequence[float]]) -> list[list[float]]:
    """Z-scores among all turns of all the rollouts, in the rows' shape."""
    pooled = iter(standardised([value for row in rows for value in row]))
    return [[next(pooled) for _ in row] for row in rows]


def returns_to_go(rewards: Sequence[float], gamma: float) -> list[float]:
    return list(accumulate(reversed(rewards), lambda later, now: now + gamma * later))[::-1]


BUILT_IN = {
    "trloo": "driftline.derive.credit.baselines:Trloo",
    "mt_grpo": "driftline.derive.credit.baselines:MtGrpo",
    "match_tir": "driftline.derive.credit.baselines:MatchTir",
    "igpo": "driftline.derive.credit.information:Igpo",
    "tips": "driftline.derive.credit.information:Tips",
    "trace": "driftline.derive.credit.information:Trace",
    "gagpo": "driftline.derive.credit.episodes:Gagpo",
    "mr_search": "driftline.derive.credit.episodes:MrSearch",
    "gtpo": "driftline.derive.credit.gtpo:Gtpo",
    "critic": "driftline.derive.credit.sweet_rl:CriticScore",
    "tree": "driftline.derive.credit.branched:TreeValue",
    "rise": "driftline.derive.credit.branched:Rise",
}

AnyCreditRule = Annotated[CreditRule, by_kind(CreditRule, BUILT_IN)]
