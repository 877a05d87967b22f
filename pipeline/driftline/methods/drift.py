"""DRIFT's weighted SFT loss (arXiv 2605.31455).

As in the authors' code, and unlike the paper's figure, a reply's log-probability is a token mean.
"""

from torch import Tensor


def last_turn(turn: Tensor) -> Tensor:
    """Marks the trained tokens, given each token's turn: 0 for context and -1 for padding."""
    return (turn > 0) & (turn == turn.amax(dim=1, keepdim=True))


def drift_loss(logprobs: Tensor, turn: Tensor, weights: Tensor, denominator: float) -> Tensor:
    """These rows' part of L = (1/B) sum_j w_j (-P_T / n_T)_j.

    `logprobs` and `turn` are [row, token] and `weights` is [row]. With the whole step's
    denominator, the parts of any split into micro-batches add up to the same loss.
    """
    trained = last_turn(turn)
    mean_logprob = logprobs.where(trained, 0.0).sum(dim=1) / trained.sum(dim=1).clamp(min=1)
    return -(weights * mean_logprob).sum() / denominator
