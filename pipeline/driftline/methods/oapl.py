"""OAPL (arXiv 2602.19362): regresses each trajectory's log-ratio on its optimal advantage."""

import math
from collections.abc import Sequence
from statistics import fmean

from pydantic import Field

from driftline.methods.base import Method
from driftline.methods.datasets.groups import Groups
from driftline.training.batches import Batch, Tensor


class Oapl(Method):
    """(beta D - (R - V))^2, which the best KL-regularised policy brings to 0.

    The paper calls `value_beta` beta_1, and `beta` beta_2.
    """

    dataset = Groups
    needs_reference = "tokens"  # sums would do, but this way NFT can use the same pass
    needs_plain_samples = True
    defaults = {"learning_rate": 1e-6}
    collapse_remedy = "Lower train.learning_rate, or raise train.beta."

    beta: float = Field(default=1e-3, gt=0)
    value_beta: float = Field(default=1.0, gt=0)

    def group_baseline(self, rewards: Sequence[float]) -> float:
        """V = value_beta log mean exp(R / value_beta), shifted so that it cannot overflow."""
        best = max(rewards)
        tilted = fmean(math.exp((reward - best) / self.value_beta) for reward in rewards)
        return best + self.value_beta * math.log(tilted)

    def implicit_reward(self, rows: Batch) -> Tensor:
        return self.beta * rows.log_ratio

    def loss(self, batch: Batch) -> Tensor:
        return (self.implicit_reward(batch) - (batch.reward - batch.baseline)).square()
