"""The `credit` section of a recipe, and one task's rows of the `advantages` table."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, Literal

from pydantic import Field

from driftline.core.errors import DriftlineError, one_line
from driftline.core.records import Trajectory, Turn
from driftline.core.spec import Spec
from driftline.derive.credit import AnyCreditRule, CreditRule, Rollout

_DIGITS = 9
"""Advantages are rounded to this many decimals, so that floating-point noise counts as 0."""


class CreditSpec(Spec):
    shorthand = "rule"

    rule: AnyCreditRule | None = None
    weights: Literal["exponential", "filter"] = "exponential"
    beta: float = Field(default=1.0, gt=0)
    max_weight: float = Field(default=20.0, gt=0)
    drop_unsolved: bool = False

    def weigh(self, turn: Turn, advantage: float | None) -> tuple[float | None, str | None]:
        """Returns the turn's training weight, or else None and the reason for dropping it."""
        if turn.cut_off:
            return None, "cut_off"
        if advantage is None:
            return None, "not_kept"
        if self.weights == "filter":
            return (1.0, None) if advantage > 0 else (None, "no_advantage")
        return math.exp(min(advantage / self.beta, math.log(self.max_weight))), None


def node_names(group: Sequence[Trajectory]) -> dict[str, list[str]]:
    """Each trajectory's turn ids, as `id#turn`. A branch reuses the ids of its parent's turns."""
    names: dict[str, list[str]] = {}
    for one in group:  # a parent comes before its branches
        shared = names[one.branch.parent_id] if one.branch and one.branch.parent_id else []
        own = [f"{one.trajectory_id}#{turn.turn}" for turn in one.own_turns]
        names[one.trajectory_id] = shared[: len(one.turns) - len(own)] + own
    return names


def advantage_rows(
    spec: CreditSpec, task_id: str, group: Mapping[str, Rollout]
) -> Iterator[dict[str, Any]]:
    """Yields a row for each turn. A turn that branches share gets their mean advantage, once."""
    assert spec.rule
    given: dict[str, list[float]] = defaultdict(list)
    for node, advantage in _by_node(spec.rule, task_id, list(group.values())):
        given[node] += [] if advantage is None else [advantage]
    for name, rollout in group.items():
        histories = [rollout.opening, *rollout.nodes[:-1]]
        for history, node, turn in zip(histories, rollout.nodes, rollout.turns, strict=True):
            if (values := given.pop(node, None)) is not None:
                advantage = round(fmean(values), _DIGITS) if values else None
                weight, reason = spec.weigh(turn, advantage)
                place = {"trajectory_id": name, "task_id": task_id, "turn": turn.turn}
                credit = {"advantage": advantage, "weight": weight, "reason": reason}
                yield place | {"history": history} | credit


def _by_node(
    rule: CreditRule, task_id: str, group: Sequence[Rollout]
) -> list[tuple[str, float | None]]:
    try:
        rows = zip(group, rule.advantages(group), strict=True)
        found = [pair for one, own in rows for pair in zip(one.nodes, own, strict=True)]
        if not all(value is None or math.isfinite(value) for _, value in found):
            raise ValueError("an advantage is not finite")
    except Exception as error:
        raise DriftlineError(
            f"The credit rule failed on task {task_id} ({one_line(error)}). It must give each "
            "rollout a number or None for each of its turns."
        ) from error
    return found
