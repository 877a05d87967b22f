"""REFUEL (arXiv 2410.04612): regresses a gap in log-ratios on a gap in rewards."""

from typing import Self

from pydantic import Field

from driftline.methods.base import Method
from driftline.methods.datasets.preferences import BranchPairs
from driftline.training.batches import Batch, PairBatch, Tensor


class Refuel(Method):
    """((D_a - D_b) - eta (R_a - R_b))^2, on the turn at which two branches part.

    Later turns act through the rewards alone.
    """

    dataset = BranchPairs
    needs_reference = True
    branching = "two_ways"
    defaults = {"learning_rate": 3e-7}
    collapse_remedy = "Lower train.learning_rate or train.eta."

    eta: float = Field(default=1.0, gt=0)
    temperature: float = Field(default=1.0, gt=0)

    @property
    def scoring_temperature(self) -> float:
        return self.temperature

    def sampled_at(self, temperature: float) -> Self:
        return self.with_defaults(temperature=temperature)

    def implicit_reward(self, rows: Batch) -> Tensor:
        return rows.log_ratio / self.eta

    def loss(self, batch: PairBatch) -> Tensor:
        gap = batch.chosen.log_ratio - batch.rejected.log_ratio
        return (gap - self.eta * batch.margin).square()
