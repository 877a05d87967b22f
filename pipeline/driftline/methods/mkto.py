"""M-KTO (arXiv 2409.02392): KTO on the policy's own tokens in every turn."""

from pydantic import Field

from driftline.methods.base import Method
from driftline.methods.datasets.preferences import Labels
from driftline.training.batches import Batch, Tensor


class Mkto(Method):
    """lambda (1 - sigmoid(+-beta (D - z0))), with the sign and the lambda of the row's label.

    As in the authors' code, beta multiplies the log-ratio once; the printed formula has it twice.
    """

    dataset = Labels
    needs_reference = True
    defaults = {"learning_rate": 2e-7, "batch_size": 32}
    collapse_remedy = "Lower train.learning_rate, or raise train.desirable_weight or train.beta."

    beta: float = Field(default=0.1, gt=0)
    desirable_weight: float = Field(default=1.0, ge=0)
    undesirable_weight: float = Field(default=1.0, ge=0)

    def step_baseline(self, mismatched_log_ratios: Tensor) -> float:
        """z0, an estimate of the KL from the reference: average, then clamp."""
        return max(0.0, mismatched_log_ratios.mean().item()) if len(mismatched_log_ratios) else 0.0

    def implicit_reward(self, rows: Batch) -> Tensor:
        return self.beta * rows.log_ratio

    def loss(self, batch: Batch) -> Tensor:
        advantage = self.beta * (batch.log_ratio - batch.baseline)
        if_desirable = self.desirable_weight * (-advantage).sigmoid()
        return if_desirable.where(batch.desirable, self.undesirable_weight * advantage.sigmoid())
