"""Losses on pairs: M-DPO (arXiv 2409.02392) and DMPO (arXiv 2406.14868).

Each gives these pairs' part of a step's loss. `denominator` is the number of pairs in the whole
step, so the parts of any split into micro-batches add up to the same loss.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from driftline.training.logprobs import Turns


class PairLoss(NamedTuple):
    loss: Tensor
    chosen_rewards: Tensor
    rejected_rewards: Tensor


def mdpo_loss(
    chosen: Turns, rejected: Turns, beta: float, nll_coef: float, denominator: float
) -> PairLoss:
    """-log sigmoid(beta (D_w - D_l)) + alpha NLL_w, where D sums over the policy's tokens alone.

    The NLL is a token mean within each pair, as in the authors' runs of one pair a micro-batch.
    """
    better, worse = (beta * side.log_ratios.sum(dim=1) for side in (chosen, rejected))
    nll = -chosen.policy.sum(dim=1) / chosen.tokens.sum(dim=1)
    losses = -logsigmoid(better - worse) + nll_coef * nll
    return PairLoss(losses.sum() / denominator, better, worse)


def dmpo_loss(
    chosen: Turns, rejected: Turns, beta: float, gamma: float, denominator: float
) -> PairLoss:
    """-log sigmoid(beta (S_w - S_l)), where S weighs each turn's log-ratio by `turn_weights`."""
    better, worse = (
        beta * (turn_weights(side.tokens, gamma) * side.log_ratios).sum(dim=1)
        for side in (chosen, rejected)
    )
    return PairLoss(-logsigmoid(better - worse).sum() / denominator, better, worse)


def turn_weights(tokens: Tensor, gamma: float) -> Tensor:
    """c(t, T) = sum_{s=t..T} gamma^(s-1) / sum_{s=1..T} gamma^(s-1), with each row's own T.

    The sums stay accurate near gamma = 1, where the closed form does not.
    """
    steps = torch.arange(tokens.shape[1], dtype=torch.float64, device=tokens.device)
    remaining = (gamma**steps * (tokens > 0)).flip(1).cumsum(dim=1).flip(1)
    weights: Tensor = remaining / remaining[:, :1]
    return weights
