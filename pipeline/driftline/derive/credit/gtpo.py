"""GTPO's credit rule. Its rewards come from the scorer of the same name."""

from collections.abc import Sequence

from pydantic import Field

from driftline.derive.credit import (
    Advantages,
    Rollout,
    returns_to_go,
    standardised_together,
)
from driftline.derive.credit.baselines import RewardRule


class Gtpo(RewardRule):
    """A_t = z(G_t), among all turns of all the task's rollouts."""

    scorer: str = "gtpo"
    gamma: float = Field(default=0.9, ge=0, le=1)

    def advantages(self, group: Sequence[Rollout]) -> Advantages:
        returns = [returns_to_go(one.rewards(self.scorer), self.gamma) for one in group]
        return standardised_together(returns)
