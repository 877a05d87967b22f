"""Advantage-weighted regression: SFT on single turns, each with a weight."""

from driftline.methods.base import Method
from driftline.methods.datasets.weighted import WeightedTurns
from driftline.training.batches import Batch, Tensor


class Awr(Method):
    """L = (1/B) sum w (-P_t / n_t), where the `credit` section turns an advantage into w."""

    dataset = WeightedTurns

    def loss(self, batch: Batch) -> Tensor:
        return -batch.weight * batch.mean_logprob
