"""The mathematics of a training method, which is all that the trainer knows of one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from statistics import fmean
from typing import Any, ClassVar

from driftline.training.batches import Batch, Reference, Tensor


class Objective(ABC):
    """A loss, with optional hooks. The loss of a step is sum(loss) / sum(share).

    `Method` adds settings to it. The two are apart because the GPU checks run without pydantic.
    """

    needs_reference: ClassVar[Reference] = False
    collapse_remedy: ClassVar[str] = "Lower train.learning_rate."

    @abstractmethod
    def loss(self, batch: Any) -> Tensor:
        """One value for each example of a `Batch` or `PairBatch`, from that example alone."""

    def share(self, weight: float, tokens: int) -> float:
        """What an example adds to the denominator of its optimiser step."""
        return 1.0

    def implicit_reward(self, rows: Batch) -> Tensor:
        """How much the policy prefers each row. It is logged as `rewards/chosen` and the like."""
        return rows.log_ratio if self.needs_reference else rows.mean_logprob

    def reweigh(self, weight: float, draw: float) -> float:
        """For `WeightedTrajectories`: a training row's weight. At 0 the row is never computed.

        `draw` is a random number in [0, 1) that depends only on the row and the recipe's seed.
        """
        return weight

    def group_baseline(self, rewards: Sequence[float]) -> float:
        """For `Groups`: `batch.baseline`, from the rewards of all of a task's trajectories."""
        return fmean(rewards)

    def step_baseline(self, mismatched_log_ratios: Tensor) -> float:
        """For `Labels`: `batch.baseline`, from a pass without gradient before each step.

        That pass gives each of the step's prompts the replies to another prompt.
        """
        raise NotImplementedError

    @property
    def has_step_baseline(self) -> bool:
        return type(self).step_baseline is not Objective.step_baseline

    @property
    def scoring_temperature(self) -> float:
        """Divides the logits of the policy and of the reference."""
        return 1.0
