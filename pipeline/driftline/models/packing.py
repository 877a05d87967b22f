"""Whether a model gives the same result when several sequences share one row.

Both the embedded sampler and the trainer pack. Each decides from the config and then from a
comparison with plain forward passes.
"""

import inspect
import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def packing_obstacle(model: Any) -> str | None:
    """What in the architecture would ignore a packed row's mask or positions, if anything."""
    config = model.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or ())
    window = getattr(config, "sliding_window", None) or getattr(config, "window_size", None)
    if "sliding_attention" in layer_types or (window and not layer_types):
        return "it uses sliding-window attention"
    if others := layer_types - {"full_attention"}:
        return f"it has {' and '.join(sorted(others))} layers"
    if getattr(model, "_is_stateful", False):
        return "it has recurrent layers"
    takes_positions = "position_ids" in inspect.signature(type(model.base_model).forward).parameters
    if getattr(config, "alibi", False) or not takes_positions:
        return "its attention does not follow position ids"
    return None


def probe_sequences(model: Any) -> list[list[int]]:
    """Short random sequences: two that branch from one prefix, and one that shares nothing."""
    draw = random.Random(0)
    vocabulary = range(model.get_input_embeddings().num_embeddings)
    prefix, first, second, other = (draw.choices(vocabulary, k=k) for k in (5, 7, 4, 6))
    return [prefix + first, prefix + second, other]


@torch.no_grad()
def plain_logprobs(model: Any, ids: Sequence[int]) -> Tensor:
    """Log-probabilities of `ids[1:]` from the model's own forward pass on that sequence alone."""
    row = torch.tensor([ids], device=model.device)
    logits: Tensor = model(input_ids=row[:, :-1], use_cache=False).logits[0]
    return logits.float().log_softmax(-1).gather(1, row[0, 1:, None])[:, 0]


def disagreement(model: Any, packed: Tensor, plain: Tensor) -> str | None:
    """Says so if two sets of log-probabilities differ by more than rounding explains."""
    gaps = (packed - plain).abs()
    exact = torch.finfo(model.dtype).bits >= 32
    gap, tolerance = (gaps.max(), 5e-3) if exact else (gaps.mean(), 0.15)
    if gap <= tolerance:
        return None
    return f"its packed log-probabilities differ from plain ones by {gap:.2g}"
