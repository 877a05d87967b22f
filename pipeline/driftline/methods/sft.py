"""Supervised fine-tuning, on demonstrations or on a sample's successes."""

from typing import Literal, Self

from driftline.methods.base import Method
from driftline.methods.datasets.base import Dataset, Setup
from driftline.methods.datasets.imitation import Demonstrations, Successes
from driftline.training.batches import Batch, Tensor


class MeanNll(Method):
    """The negative log-likelihood, as one mean over all tokens of the optimiser step."""

    def loss(self, batch: Batch) -> Tensor:
        return -batch.logprob

    def share(self, weight: float, tokens: int) -> float:
        return tokens


class Sft(MeanNll):
    dataset = Successes

    data: Literal["auto", "demonstrations", "successes"] = "auto"

    def dataset_in(self, setup: Setup) -> Dataset:
        needs_scores = setup.rewrite and setup.rewrite.takes_failures
        usual = "demonstrations" if setup.has_demonstrations and not needs_scores else "successes"
        data = usual if self.data == "auto" else self.data
        return (Demonstrations if data == "demonstrations" else Successes)(self, setup)

    def without_scores(self) -> Self:
        return self.model_copy(update={"data": "demonstrations"}) if self.data == "auto" else self
