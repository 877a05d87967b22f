"""M-DPO (arXiv 2409.02392): DPO on the policy's own tokens in every turn."""

from pydantic import Field

from driftline.methods.base import Method
from driftline.methods.datasets.preferences import Pairs
from driftline.training.batches import Batch, PairBatch, Tensor, logsigmoid


class Mdpo(Method):
    """-log sigmoid(beta (D_w - D_l)) + nll_coef NLL_w, where D is a trajectory's log-ratio.

    The NLL is a token mean within each pair, as in the authors' runs of one pair a micro-batch.
    """

    dataset = Pairs
    needs_reference = True
    defaults = {"learning_rate": 4e-7, "batch_size": 32}
    collapse_remedy = (
        "Add an SFT term on the chosen replies with train.nll_coef (try 1), lower "
        "train.learning_rate, or raise train.beta."
    )

    beta: float = Field(default=0.1, gt=0)
    nll_coef: float = Field(default=0.0, ge=0)

    def implicit_reward(self, rows: Batch) -> Tensor:
        return self.beta * rows.log_ratio

    def loss(self, batch: PairBatch) -> Tensor:
        gap = self.implicit_reward(batch.chosen) - self.implicit_reward(batch.rejected)
        return -logsigmoid(gap) - self.nll_coef * batch.chosen.mean_logprob
