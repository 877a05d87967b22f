"""DMPO (arXiv 2406.14868): DPO in which a trajectory's early turns count the most."""

from pydantic import Field

from driftline.methods.base import Method
from driftline.methods.datasets.preferences import Pairs
from driftline.training.batches import Batch, PairBatch, Tensor, logsigmoid


class Dmpo(Method):
    """-log sigmoid(beta (S_w - S_l)), where S weighs each turn's log-ratio by `turn_weights`."""

    dataset = Pairs
    needs_reference = True
    defaults = {"learning_rate": 1e-6, "batch_size": 32, "epochs": 3}
    collapse_remedy = (
        "Lower train.learning_rate or train.epochs, or raise train.beta. The method mdpo can also "
        "add an SFT term on the chosen replies, with train.nll_coef."
    )

    beta: float = Field(default=0.1, gt=0)
    gamma: float = Field(default=0.7, ge=0, le=1)

    def turn_weights(self, rows: Batch) -> Tensor:
        """c(t, T) = sum_{s=t..T} gamma^(s-1) / sum_{s=1..T} gamma^(s-1), with each row's own T.

        The sums stay accurate near gamma = 1, where the closed form does not.
        """
        tokens = rows.turn_tokens
        discounts = tokens.new_tensor([self.gamma**turn for turn in range(tokens.shape[1])])
        remaining = (discounts * (tokens > 0)).flip(1).cumsum(dim=1).flip(1)
        return remaining / remaining[:, :1]

    def implicit_reward(self, rows: Batch) -> Tensor:
        return self.beta * (self.turn_weights(rows) * rows.turn_log_ratios).sum(dim=1)

    def loss(self, batch: PairBatch) -> Tensor:
        gap = self.implicit_reward(batch.chosen) - self.implicit_reward(batch.rejected)
        return -logsigmoid(gap)
