"""Runs a model on many sequences that are packed into one row.

Most of a model treats each token alone, and so does not care about the layout. Attention, short
convolutions and recurrences look at earlier tokens, and a `Layout` tells them which those are.
The trainer's prefix tree and the embedded sampler's slots are the two layouts.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from driftline.models.attention import CAUSAL, AttentionScores, Visibility

_IMPLEMENTATION = "driftline_packed"

Recurrence = Callable[[list[Tensor], Tensor | None], tuple[Tensor, Tensor]]
"""Maps inputs [batch, token, ...] and an initial state to outputs and the final state."""


class Layout(ABC):
    ids: Tensor
    positions: Tensor
    """Each token's position within its own sequence."""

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
            return checkpoint(self._applied(model.config)(layer), *arguments, **options)

        name = "_gradient_checkpointing_func"
        modules = model.modules() if torch.is_grad_enabled() else ()
        with ExitStack() as restore:
            for module in modules:
                if checkpoint := vars(module).get(name):
                    restore.callback(setattr, module, name, checkpoint)
                    setattr(module, name, partial(laid_out, checkpoint))
            yield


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
