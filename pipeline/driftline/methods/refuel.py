"""REFUEL's regression (arXiv 2410.04612)."""

from torch import Tensor

from driftline.methods.dpo import PairLoss
from driftline.training.logprobs import Turns


def refuel_loss(
    first: Turns, second: Turns, reward_gaps: Tensor, eta: float, denominator: float
) -> PairLoss:
    """These pairs' part of the mean of ((D_a - D_b) - eta (R_a - R_b))^2.

    Each side holds only the turn at which the two part. Later ones act through the rewards alone.
    """
    a, b = (side.log_ratios.sum(dim=1) for side in (first, second))
    return PairLoss((a - b - eta * reward_gaps).square().sum() / denominator, a / eta, b / eta)
