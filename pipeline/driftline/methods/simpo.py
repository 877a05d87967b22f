"""SimPO (arXiv 2405.14734): preferences by mean log-probability, without a reference model."""

from pydantic import Field

from driftline.methods.base import Method
from driftline.methods.datasets.preferences import Pairs
from driftline.training.batches import Batch, PairBatch, Tensor, logsigmoid


class Simpo(Method):
    """-log sigmoid(beta (P_w / n_w - P_l / n_l) - margin), over the tokens of all turns."""

    dataset = Pairs
    defaults = {"learning_rate": 1e-6, "batch_size": 32}

    beta: float = Field(default=2.0, gt=0)
    margin: float = Field(default=1.0, ge=0)

    def implicit_reward(self, rows: Batch) -> Tensor:
        return self.beta * rows.mean_logprob

    def loss(self, batch: PairBatch) -> Tensor:
        gap = self.implicit_reward(batch.chosen) - self.implicit_reward(batch.rejected)
        return -logsigmoid(gap - self.margin)
