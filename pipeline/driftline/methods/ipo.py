"""IPO (arXiv 2310.12036): regresses a pair's gap in log-ratios on a fixed target."""

from pydantic import Field

from driftline.methods.base import Method
from driftline.methods.datasets.preferences import Pairs
from driftline.training.batches import Batch, PairBatch, Tensor


class Ipo(Method):
    """(D_w / n_w - D_l / n_l - 1 / (2 beta))^2. As in TRL, each log-ratio is a token mean."""

    dataset = Pairs
    needs_reference = True
    defaults = {"learning_rate": 5e-7, "batch_size": 32}
    collapse_remedy = "Lower train.learning_rate, or raise train.beta."

    beta: float = Field(default=0.1, gt=0)

    def implicit_reward(self, rows: Batch) -> Tensor:
        return self.beta * rows.log_ratio

    def loss(self, batch: PairBatch) -> Tensor:
        chosen, rejected = (side.log_ratio / side.tokens for side in (batch.chosen, batch.rejected))
        return (chosen - rejected - 1 / (2 * self.beta)).square()
