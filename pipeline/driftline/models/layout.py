"""Runs a model on many sequences that are packed into one row.

Most of a model treats each token alone, and so does not care about the layout. Attention, short
convolutions and recurrences look at earlier tokens, and a `Layout` tells them which those are.
The trainer's prefix tree and the embedded sampler's slots are the two layouts.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

_IMPLEMENTATION = "driftline_packed"
_CHECKPOINT = "_gradient_checkpointing_func"

Recurrence = Callable[[list[Tensor], Tensor | None], tuple[Tensor, Tensor]]
"""Maps inputs [batch, token, ...] and an initial state to outputs and the final state."""


@dataclass(frozen=True, eq=False)
class Visibility:
    """A layer's masking rule over positions: causal, a sliding window, chunks, and so on.

    A packed pass gives this to the layer in place of a mask, since the rule is about positions in
    a sequence and not about places in the row.
    """

    mask_function: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

    def __call__(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        first = query_positions.new_zeros(())  # of the batch, and of the heads
        return self.mask_function(first, first, query_positions, key_positions)

    def __getitem__(self, index: tuple[slice, ...]) -> "Visibility":
        """Gemma 4 slices its masks, even where it keeps all of them."""
        if any(part not in (slice(None), slice(0, None)) for part in index):
            raise NotImplementedError("attention on a part of the mask")
        return self


CAUSAL = Visibility(causal_mask_function)


@dataclass(frozen=True)
class AttentionScores:
    """How a layer turns queries and keys into attention weights."""

    scale: float
    soft_cap: float | None = None
    sinks: Tensor | None = None
    """[head]: a logit that takes its share of the softmax and adds nothing to the output."""

    @classmethod
    def of(cls, query: Tensor, options: Mapping[str, Any]) -> "AttentionScores":
        """Reads the settings from what a layer passes to transformers' attention functions."""
        for name in ("position_bias", "indices", "block_indices"):
            if options.get(name) is not None:
                raise NotImplementedError(f"attention with {name}")
        scale = options.get("scaling") or query.shape[3] ** -0.5
        return cls(scale, options.get("softcap"), options.get("s_aux", options.get("sinks")))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        """Attends over [batch, head, token, dim]. All heads share the `additive` mask."""
        rows, heads, tokens, _ = query.shape
        is_plain = self.soft_cap is None and self.sinks is None
        if is_plain and tokens > 1:
            return scaled_dot_product_attention(
                query, key, value, mask, scale=self.scale, enable_gqa=True
            )
        # Query heads that share a key head are folded into the token axis, so no key is copied.
        grouped = query.reshape(rows, key.shape[1], -1, query.shape[3])
        if is_plain:
            output = scaled_dot_product_attention(grouped, key, value, mask, scale=self.scale)
        else:
            weights = self._weights((grouped @ key.mT).view(rows, heads, tokens, -1), mask)
            output = weights.to(value.dtype).reshape(*grouped.shape[:3], -1) @ value
        return output.reshape(rows, heads, tokens, -1)

    def _weights(self, products: Tensor, mask: Tensor) -> Tensor:
        scores = products.float() * self.scale
        if self.soft_cap is not None:
            scores = self.soft_cap * torch.tanh(scores / self.soft_cap)
        scores = scores + mask
        if self.sinks is None:
            return scores.softmax(-1)
        sinks = self.sinks.float().view(-1, 1, 1).expand(*scores.shape[:3], 1)
        return torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts a boolean mask into one that is added to the attention scores."""
    mask = torch.zeros(visible.shape, dtype=dtype, device=visible.device)
    return mask.masked_fill_(~visible, torch.finfo(dtype).min)


class Layout(ABC):
    ids: Tensor
    positions: Tensor
    """Each token's position within its own sequence."""
    _calls = 0

    def next_call(self) -> int:
        """Numbers the layers' calls in a pass, since a model may call one module several times."""
        self._calls += 1
        return self._calls

    @abstractmethod
    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        visibility: Visibility,
        scoring: AttentionScores,
    ) -> Tensor:
        """Attention within each sequence, from [1, head, token, dim] to [1, token, head, dim]."""

    @abstractmethod
    def windows(self, inputs: Tensor, width: int) -> Tensor:
        """Gives each token's convolution window: [token, channel] to [token, width, channel].

        Places before the start of a sequence hold zeros.
        """

    @abstractmethod
    def scan(self, recurrence: Recurrence, inputs: list[Tensor]) -> Tensor:
        """Runs the recurrence along each sequence. Inputs and the result are [1, token, ...]."""

    def run(self, model: Any, **options: Any) -> Any:
        """Runs a model, or its decoder, on this row. The model is left as it was."""
        with self._applied(model.config), self._also_when_recomputed(model):
            return model(
                input_ids=self.ids[None],
                position_ids=self.positions[None],
                # Without it, transformers would guess the sequences from the positions.
                attention_mask=torch.ones_like(self.ids)[None],
                use_cache=False,
                **options,
            )

    @contextmanager
    def _applied(self, config: Any) -> Iterator[None]:
        config = config.get_text_config()
        own, token = config._attn_implementation, current_layout.set(self)
        config._attn_implementation = _IMPLEMENTATION
        try:
            yield
        finally:
            config._attn_implementation = own
            current_layout.reset(token)

    @contextmanager
    def _also_when_recomputed(self, model: Any) -> Iterator[None]:
        """Also applies the layout when gradient checkpointing recomputes a layer after `run`."""

        def laid_out(checkpoint: Any, layer: Any, *arguments: Any, **options: Any) -> Any:
            earlier_calls = self._calls

            def run_layer(*arguments: Any, **options: Any) -> Any:
                self._calls = earlier_calls
                with self._applied(model.config):
                    return layer(*arguments, **options)

            return checkpoint(run_layer, *arguments, **options)

        with ExitStack() as restore:
            for module in checkpointed_layers(model) if torch.is_grad_enabled() else ():
                checkpoint = getattr(module, _CHECKPOINT)
                restore.callback(setattr, module, _CHECKPOINT, checkpoint)
                setattr(module, _CHECKPOINT, partial(laid_out, checkpoint))
            yield


def checkpointed_layers(model: Any) -> list[Any]:
    """The modules on which gradient checkpointing is turned on."""
    return [module for module in model.modules() if vars(module).get(_CHECKPOINT)]


current_layout: ContextVar[Layout | None] = ContextVar("current_layout", default=None)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Visibility | None,
    **options: Any,
) -> tuple[Tensor, None]:
    layout = current_layout.get()
    assert layout
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        query = _with_temperatures_by_position(module, query, layout.positions)
    scoring = AttentionScores.of(query, options)
    return layout.attend(query, key, value, attention_mask or CAUSAL, scoring), None


def _with_temperatures_by_position(module: Any, query: Tensor, positions: Tensor) -> Tensor:
    """Corrects Llama 4's query scaling, which goes by index in the row and not by position."""
    places = torch.arange(len(positions), device=positions.device)
    right, applied = (
        1 + module.attn_scale * torch.log1p((counted + 1) // module.floor_scale)
        for counted in (positions, places)
    )
    correction: Tensor = right / applied
    return (query * correction[:, None]).to(query.dtype)


def _visibility(mask_function: Any = CAUSAL.mask_function, **_: Any) -> Visibility:
    return Visibility(mask_function)


AttentionInterface.register(_IMPLEMENTATION, _attention)
AttentionMaskInterface.register(_IMPLEMENTATION, _visibility)
