"""Checks whether a model gives the same results when several sequences are packed in one row.

Both the embedded sampler and the trainer pack. Each decides from the config and the modules, and
then from a comparison with plain forward passes.
"""

import inspect
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import product
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from driftline.models.recurrence import recurrent_layers

_LOCAL_ATTENTION = {
    "sliding_attention": "sliding windows",
    "hybrid_sliding": "sliding windows",
    "chunked_attention": "chunked attention",
}
_RECURRENT = {"linear_attention", "mamba", "conv", "hybrid", "hybrid_sliding"}
_PACKABLE = {"full_attention", "attention", "mlp", "moe", *_LOCAL_ATTENTION, *_RECURRENT}
"""Other layer types, such as sparse attention, may differ only on rows longer than any probe."""
_SPANS = ("sliding_window", "attention_chunk_size", "floor_scale")
"""Window sizes and the like, which have no effect on a sequence shorter than they are."""
_SPAN_IN_A_PROBE = 3
_TOLERANCE_IN_32_BITS = 5e-3
_LEAST_TOLERANCE_IN_16_BITS = 0.15
_TIMES_THE_NOISE = 3


def attends(kind: str) -> bool:
    """Whether a layer of this type keeps keys and values. A hybrid one also has a state."""
    return kind.startswith("hybrid") or (kind.endswith("attention") and kind not in _RECURRENT)


def has_a_window(kind: str) -> bool:
    return _LOCAL_ATTENTION.get(kind) == _LOCAL_ATTENTION["sliding_attention"]


def decoder_of(model: Any) -> Any:
    """The model without its head: the innermost sub-model that holds the text embeddings.

    `get_decoder` goes by attribute names, and so gives some models' heads too.
    """
    embeddings = model.get_input_embeddings()
    inner = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    return next(part for part in reversed(inner) if embeddings in part.modules())


def special_layers(model: Any) -> list[str]:
    """Names the model's kinds of token-mixing layer other than full attention, for messages."""
    config = model.config.get_text_config()
    types = _layer_types(config)
    if not types and (getattr(config, "sliding_window", None) or getattr(config, "window_size", 0)):
        types = {"sliding_attention"}
    local = {_LOCAL_ATTENTION[kind] for kind in types & _LOCAL_ATTENTION.keys()}
    return [*sorted(local), *recurrent_layers(decoder_of(model))]


def packing_obstacle(model: Any) -> str | None:
    """Why the model cannot run on packed rows, or None if it can. Needs no weights."""
    config, decoder = model.config.get_text_config(), decoder_of(model)
    types, recurrent = _layer_types(config), recurrent_layers(decoder)
    if others := types - _PACKABLE:
        return f"it has {' and '.join(sorted(others))} layers"
    has_state = types & _RECURRENT if types else getattr(model, "_is_stateful", False)
    if has_state and not recurrent:
        return "it has recurrent layers of an unknown kind"
    takes_positions = "position_ids" in inspect.signature(type(decoder).forward).parameters
    if getattr(config, "alibi", False) or not (takes_positions or recurrent):
        return "its attention does not follow position ids"
    if special_layers(model) and not recurrent and not decoder._can_set_attn_implementation():
        return "its windows are built into an attention function of its own"
    return None


def _layer_types(config: Any) -> set[str]:
    return set(getattr(config, "layer_types", None) or ())


@contextmanager
def short_windows(model: Any) -> Iterator[None]:
    """Temporarily shrinks attention windows and chunks, so that short probes exercise them."""
    owners = (model.config.get_text_config(), *decoder_of(model).modules())
    with ExitStack() as restore:
        for owner, name in product(owners, _SPANS):
            if span := vars(owner).get(name):
                restore.callback(setattr, owner, name, span)
                setattr(owner, name, _SPAN_IN_A_PROBE)
        yield


def probe_sequences(model: Any) -> list[list[int]]:
    """Short random sequences: two that branch from one prefix, and one that shares nothing."""
    draw = random.Random(0)
    vocabulary = range(len(model.get_input_embeddings().weight))
    prefix, first, second, other = (draw.choices(vocabulary, k=k) for k in (5, 7, 4, 6))
    return [prefix + first, prefix + second, other]


@torch.no_grad()
def plain_logprobs(model: Any, ids: Sequence[int]) -> Tensor:
    """Log-probabilities of `ids[1:]` from the model's own forward pass on that sequence alone."""
    row = torch.tensor([ids], device=model.device)
    logits: Tensor = model(input_ids=row[:, :-1], use_cache=False).logits[0]
    return logits.float().log_softmax(-1).gather(1, row[0, 1:, None])[:, 0]


def disagreement(
    model: Any, packed: Tensor, plain: Callable[[], Tensor], dtype: torch.dtype
) -> str | None:
    """Describes the gap to the log-probabilities of `plain`, or None if it is mere rounding."""
    expected, precision = plain(), torch.finfo(dtype)
    gaps = (packed - expected).abs()
    if precision.bits >= 32:
        gap, tolerance = gaps.max().item(), _TOLERANCE_IN_32_BITS
    else:
        gap, tolerance = gaps.mean().item(), _LEAST_TOLERANCE_IN_16_BITS
        if gap > tolerance:  # a deep model amplifies rounding, so ask how much this one does
            with _embeddings_jittered(model, precision.eps):
                tolerance = _TIMES_THE_NOISE * (plain() - expected).abs().mean().item()
    if gap <= tolerance:
        return None
    return f"its packed log-probabilities differ from plain ones by {gap:.2g}"


def _embeddings_jittered(model: Any, step: float) -> AbstractContextManager[Any]:
    """Moves each embedding by about one step of rounding. Two plain passes would else be equal."""
    draws = torch.Generator().manual_seed(0)

    def jitter(_: Any, __: Any, embeddings: Tensor) -> Tensor:
        noise = torch.randn(embeddings.shape, generator=draws).to(embeddings.device)
        return (embeddings * (1 + step * noise)).to(embeddings.dtype)

    hook: AbstractContextManager[Any] = model.get_input_embeddings().register_forward_hook(jitter)
    return hook


def rescales_positions(model: Any) -> bool:
    """Whether its rotary embeddings change with the length of the input, as Phi-3's do."""
    kinds = (str(getattr(module, "rope_type", "")) for module in model.modules())
    return any("dynamic" in kind or "longrope" in kind for kind in kinds)
