"""Credit rules for the `tree` and `best_of_n` branching strategies."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from statistics import fmean
from typing import ClassVar, Literal

from driftline.derive.credit import Advantages, CreditRule, Rollout, standardised

_ROOT = ""


class TreeValue(CreditRule):
    """AT2PO: a leaf's value is its z-scored return, and a turn's is the mean of its children's."""

    reads_the_return: ClassVar[bool] = True

    children: Literal["uncertainty", "equal"] = "uncertainty"
    minus_parent: bool = False

    def advantages(self, group: Sequence[Rollout]) -> Advantages:
        ends = (one.nodes[-1] for one in group)
        leaves = dict(zip(ends, standardised([one.total_return for one in group]), strict=True))
        following: dict[str, dict[str, float]] = defaultdict(dict)
        for one in group:
            for (parent, node), turn in zip(pairwise([_ROOT, *one.nodes]), one.turns, strict=True):
                is_weighed = self.children == "uncertainty"
                following[parent][node] = math.exp(turn.uncertainty) if is_weighed else 1.0

        @cache
        def value(node: str) -> float:
            if node in leaves:
                return leaves[node]
            return fmean(map(value, following[node]), list(following[node].values()))

        paths = (pairwise([_ROOT, *one.nodes]) for one in group)
        return [[value(b) - self.minus_parent * value(a) for a, b in path] for path in paths]


class Rise(CreditRule):
    """RISE: the advantage is the turn's reward, with no baseline. `improved` starts from 0."""

    keep: Literal["all", "improved", "best_so_far", "correct"] = "all"

    def advantages(self, group: Sequence[Rollout]) -> Advantages:
        return [
            [now if self._keeps(now, own[:turn]) else None for turn, now in enumerate(own)]
            for own in (one.rewards() for one in group)
        ]

    def _keeps(self, reward: float, earlier: Sequence[float]) -> bool:
        return {
            "all": True,
            "improved": reward > (earlier[-1] if earlier else 0),
            "best_so_far": reward >= max(earlier, default=reward),
            "correct": reward >= 1,
        }[self.keep]
