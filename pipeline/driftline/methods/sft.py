"""The loss of plain and of on-policy SFT (arXiv 2602.13407).

It is one token mean over the optimiser step. The authors' code averages the means of its
micro-batches instead, and so depends on the split.
"""

from torch import Tensor


def sft_loss(logprobs: Tensor, turn: Tensor, step_tokens: float) -> Tensor:
    """These [row, token] values' part of the loss. `step_tokens` counts the step's trained ones."""
    return -logprobs.where(turn > 0, 0.0).sum() / step_tokens
