"""The output head, applied in chunks so that a large vocabulary does not fill the memory."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_LOGITS_PER_CHUNK = 2**25
_LOGITS_PER_CHUNK_ON_A_GPU = 2**28


def log_softmax(logits: Tensor, temperature: float) -> Tensor:
    return (logits.float() if temperature == 1 else logits.float() / temperature).log_softmax(-1)


def head_logprobs(
    head: Any, hidden: Tensor, slots: Tensor, targets: Tensor, temperature: float
) -> Tensor:
    """log p(targets[i] | hidden[slots[i]]). Only one chunk of logits exists at a time."""

    def chunk_logprobs(states: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
        return log_softmax(head(states), temperature)[rows, tokens]

    logits = _LOGITS_PER_CHUNK_ON_A_GPU if hidden.is_cuda else _LOGITS_PER_CHUNK
    size = max(1, logits // head.weight.shape[0])
    values = hidden.new_zeros(len(targets), dtype=torch.float32)
    for start in range(0, len(hidden), size):
        inside = (slots >= start) & (slots < start + size)
        chunk = (hidden[start : start + size], slots[inside] - start, targets[inside])
        if start + size < len(hidden):
            found = checkpoint(chunk_logprobs, *chunk, use_reentrant=False)
        else:  # the backward pass begins with this one, so keeping it costs nothing
            found = chunk_logprobs(*chunk)
        values = values.index_put((inside,), found)
    return values
