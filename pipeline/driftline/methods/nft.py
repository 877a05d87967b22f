"""NFT (arXiv 2505.18116): supervised learning on successes, and on failures as their complement."""

from pydantic import Field

from driftline.methods.base import Method
from driftline.methods.datasets.groups import Outcomes
from driftline.training.batches import Batch, Tensor


class Nft(Method):
    """With a group's success rate p and a token's ratio r = pi / pi_ref, each token costs

    in a success: -(1 - p) log r
    in a failure: -(1 - p) log max((1 - p r) / (1 - p), epsilon)
    """

    dataset = Outcomes
    needs_reference = "tokens"
    needs_plain_samples = True
    defaults = {"learning_rate": 1e-6}

    epsilon: float = Field(default=1.0, gt=0)

    def loss(self, batch: Batch) -> Tensor:
        p = batch.baseline.clamp(0.02, 0.98)[:, None]
        log_ratios = batch.token_log_ratios.clamp(max=10)
        negative = (1 - p * log_ratios.exp()) / (1 - p)
        # The floor changes the value, and lets the gradient pass as it is.
        negative = negative + (negative.clamp(min=self.epsilon) - negative).detach()
        costs = -log_ratios.where(batch.desirable[:, None], negative.log())
        return ((1 - p) * costs * batch.mask).sum(dim=1)
