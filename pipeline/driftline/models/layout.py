"""Running a model on many sequences that are laid out as one row.

Most of a model treats each token alone, and so does not care about the layout. Attention, short
convolutions and recurrences look at earlier tokens, and a `Layout` tells them which those are.
The trainer's prefix tree and the embedded sampler's slots are the two layouts.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from driftline.models.attention import CAUSAL, AttentionScores, Visibility

_IMPLEMENTATION = "driftline_packed"

Recurrence = Callable[[list[Tensor], Tensor | None], tuple[Tensor, Tensor]]
"""From inputs [batch, token, ...] and the state before them, to outputs and the state after."""


class Layout(ABC):
    ids: Tensor
    positions: Tensor
    """Of each token of the row, within its own sequence."""

    @abstractmethod
    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        visibility: Visibility,
        scoring: AttentionScores,
    ) -> Tensor:
        """From [1, head, token, dim] to [1, token, head, dim], as transformers expects."""

    @abstractmethod
    def windows(self, inputs: Tensor, width: int) -> Tensor:
        """From [token, channel] to [token, width, channel]: each token after those before it.

        Places before the start of a sequence hold zeros.
        """

    @abstractmethod
    def scan(self, recurrence: Recurrence, inputs: list[Tensor]) -> Tensor:
        """Runs the recurrence along each sequence. Inputs and the result are [1, token, ...]."""

    def run(self, model: Any, **options: Any) -> Any:
        """The output of a model or of its decoder on this row. The model is left as it was."""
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
        """Gradient checkpointing runs each layer again in the backward pass, after `run`."""

        def laid_out(checkpoint: Any, layer: Any, *arguments: Any, **options: Any) -> Any:
            return checkpoint(self._applied(model.config)(layer), *arguments, **options)

        name = "_gradient_checkpointing_func"
        modules = model.modules() if torch.is_grad_enabled() else ()
        own = {module: getattr(module, name) for module in modules if name in vars(module)}
        for module, checkpoint in own.items():
            setattr(module, name, partial(laid_out, checkpoint))
        try:
            yield
        finally:
            for module, checkpoint in own.items():
                setattr(module, name, checkpoint)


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
    """Llama 4 has scaled each query by its place in the row, whatever the position ids said."""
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
