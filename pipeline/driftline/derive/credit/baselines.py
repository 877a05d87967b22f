"""Credit rules whose baseline for turn t is turn t of the same task's other rollouts."""

from collections.abc import Callable, Sequence
from statistics import fmean

from pydantic import Field

from driftline.derive.credit import Advantages, CreditRule, Rollout, returns_to_go, standardised


class RewardRule(CreditRule):
    scorer: str | None = None

    def reads(self) -> list[str]:
        return [self.scorer] if self.scorer else []


class Trloo(RewardRule):
    """Turn-level leave-one-out: the return-to-go G_t, minus the other rollouts' mean G_t."""

    gamma: float = Field(default=1.0, ge=0, le=1)

    def advantages(self, group: Sequence[Rollout]) -> Advantages:
        returns = [returns_to_go(one.rewards(self.scorer), self.gamma) for one in group]
        return leaving_one_out(returns)


class MtGrpo(RewardRule):
    """MT-GRPO: A_t = z(outcome) + weight * z(turn score). The last turn gets z(outcome) alone."""

    scorer: str
    weight: float = Field(default=1.0, ge=0)

    def advantages(self, group: Sequence[Rollout]) -> Advantages:
        steps = [one.rewards(self.scorer) for one in group]
        outcomes = standardised([one.outcome for one in group])
        totals = standardised([one.outcome + sum(one.rewards(self.scorer)) for one in group])
        turns = _turn_by_turn(standardised, steps)
        return [
            [*(outcome + self.weight * step for step in own[:-1]), outcome]
            if len(own) > 1
            else [total]  # it took no step before its answer
            for own, outcome, total in zip(turns, outcomes, totals, strict=True)
        ]


class MatchTir(RewardRule):
    """MatchTIR: A_t is the mean of two z-scores, of the total reward and of the return-to-go."""

    gamma: float = Field(default=0.9, ge=0, le=1)

    def advantages(self, group: Sequence[Rollout]) -> Advantages:
        rewards = [one.rewards(self.scorer) for one in group]
        wholes = standardised(list(map(sum, rewards)))
        turns = _turn_by_turn(standardised, [returns_to_go(own, self.gamma) for own in rewards])
        return [[(whole + z) / 2 for z in row] for whole, row in zip(wholes, turns, strict=True)]


def _turn_by_turn(
    compare: Callable[[list[float]], list[float]], rows: Sequence[Sequence[float]]
) -> list[list[float]]:
    columns = [
        iter(compare([row[turn] for row in rows if turn < len(row)]))
        for turn in range(max(map(len, rows)))
    ]
    return [[next(column) for column in columns[: len(row)]] for row in rows]


def leaving_one_out(rows: Sequence[Sequence[float]]) -> list[list[float]]:
    """Each value, less the mean of the other rows' at its place. 0 where they have none."""

    def compare(values: list[float]) -> list[float]:
        count, mean = len(values), fmean(values)
        return [count / (count - 1) * (value - mean) if count > 1 else 0.0 for value in values]

    return _turn_by_turn(compare, rows)
