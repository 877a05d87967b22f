"""The output head, applied in chunks so that a large vocabulary does not fill the memory."""

from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from driftline.models.packing import decoder_of

_LOGITS_PER_CHUNK = 2**25
_LOGITS_PER_CHUNK_ON_A_GPU = 2**28


def log_softmax(logits: Tensor, temperature: float) -> Tensor:
    return (logits.float() if temperature == 1 else logits.float() / temperature).log_softmax(-1)


def tokens_per_chunk(vocabulary: int, on_gpu: bool) -> int:
    return max(1, (_LOGITS_PER_CHUNK_ON_A_GPU if on_gpu else _LOGITS_PER_CHUNK) // vocabulary)


def head_logprobs(
    model: Any, decoded: Any, nodes: Tensor, targets: Tensor, temperature: float
) -> Tensor:
    """log p(targets[i]) after token nodes[i] of the decoder's output, which is one row.

    Only one chunk of logits exists at a time.
    """
    distinct, slots = nodes.unique(return_inverse=True)
    hidden, output_type = decoded.last_hidden_state[0, distinct], type(decoded)

    def chunk_logprobs(states: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
        logits = _logits(model, output_type(last_hidden_state=states[None]))
        return log_softmax(logits, temperature)[rows, tokens]

    size = tokens_per_chunk(model.get_output_embeddings().weight.shape[0], hidden.is_cuda)
    values: Tensor = hidden.new_zeros(len(targets), dtype=torch.float32)
    for start in range(0, len(hidden), size):
        inside = (slots >= start) & (slots < start + size)
        chunk = (hidden[start : start + size], slots[inside] - start, targets[inside])
        if start + size < len(hidden):
            found = checkpoint(chunk_logprobs, *chunk, use_reentrant=False)
        else:  # the backward pass begins with this one, so keeping it costs nothing
            found = chunk_logprobs(*chunk)
        values = values.index_put((inside,), found)
    return values


def _logits(model: Any, decoded: Any) -> Tensor:
    """Runs the model's own forward pass, with its decoder replaced by the output `decoded`.

    That way the logits are scaled or capped as the model does it, whatever it calls those settings.
    """
    with patch.object(decoder_of(model), "forward", lambda *_, **__: decoded):
        unused = torch.zeros(1, 1, dtype=torch.long, device=decoded.last_hidden_state.device)
        # TRL and accelerate wrap the instance's `forward`, so call the class's.
        logits: Tensor = type(model).forward(model, input_ids=unused, use_cache=False).logits[0]
    return logits
