"""DRIFT (arXiv 2605.31455): SFT on each trajectory's last turn, with importance weights."""

from pydantic import Field

from driftline.methods.base import Method
from driftline.methods.datasets.weighted import WeightedTrajectories
from driftline.training.batches import Batch, Tensor


class Drift(Method):
    """L = (1/B) sum w (-P_T / n_T).

    As in the authors' code, and unlike the paper's figure, a reply's log-probability is a mean.
    """

    dataset = WeightedTrajectories
    needs_plain_samples = True

    self_normalised: bool = False
    thinning: float = Field(default=0.1, ge=0, le=1)

    def loss(self, batch: Batch) -> Tensor:
        return -batch.weight * batch.mean_logprob

    def share(self, weight: float, tokens: int) -> float:
        return weight if self.self_normalised else 1.0

    def reweigh(self, weight: float, draw: float) -> float:
        """Thinning skips most light rows and weighs up the rest. The expected gradient stays."""
        if weight >= self.thinning:
            return weight
        return self.thinning if draw < weight / self.thinning else 0.0
