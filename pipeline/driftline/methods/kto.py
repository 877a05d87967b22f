"""M-KTO's loss (arXiv 2409.02392).

As in the authors' code, beta multiplies the log-ratio once; the printed formula has it twice.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from driftline.training.logprobs import Turns


class LabelLoss(NamedTuple):
    loss: Tensor
    rewards: Tensor


def kl_baseline(mismatched_log_ratios: Tensor) -> float:
    """z0, from the log-ratios of a whole step's mismatched sequences: average, then clamp."""
    return max(0.0, mismatched_log_ratios.mean().item()) if len(mismatched_log_ratios) else 0.0


def mkto_loss(
    turns: Turns,
    desirable: Tensor,
    baseline: float,
    *,
    beta: float,
    desirable_weight: float,
    undesirable_weight: float,
    denominator: float,
) -> LabelLoss:
    """These rows' part of the mean of lambda (1 - sigmoid(+-beta (D - z0))) over both classes."""
    log_ratio = turns.log_ratios.sum(dim=1)
    advantage = beta * (log_ratio - baseline)
    losses = torch.where(
        desirable,
        desirable_weight * (-advantage).sigmoid(),
        undesirable_weight * advantage.sigmoid(),
    )
    return LabelLoss(losses.sum() / denominator, beta * log_ratio)
