"""The `environment` scorer: the rewards that the environment gave while it was played."""

import math
from typing import Literal

from driftline.core.records import LIMITS, Verdict
from driftline.scorers.base import TRUNCATED, DirectScorer, Verdicts
from driftline.scorers.cases import Case

_DIGITS = 9
"""A total is rounded, so that rewards such as ten of 0.1 reach a `pass_at` of 1."""


class EnvironmentReward(DirectScorer):
    per: Literal["turn", "trajectory"] = "turn"
    total: Literal["sum", "last"] = "sum"

    def verdicts_on(self, case: Case) -> Verdicts:
        turns, steps = case.trajectory.turns, case.trajectory.steps
        rewards = {step.turn: step.reward for step in steps if step.reward is not None}
        counted = [r for turn, r in rewards.items() if self.total == "sum" or turn == len(turns)]
        if turns[-1].cut_off or (not counted and case.trajectory.end_reason in LIMITS):
            whole = TRUNCATED
        elif counted:
            whole = Verdict(round(math.fsum(counted), _DIGITS))
        else:
            return {None: Verdict(None, "error", detail="the environment gave no reward")}
        by_turn: Verdicts = {turn.turn: Verdict(rewards.get(turn.turn, 0.0)) for turn in turns}
        if whole is TRUNCATED:
            by_turn[len(turns)] = TRUNCATED
        return (by_turn if self.scores_turns else {}) | {None: whole}
