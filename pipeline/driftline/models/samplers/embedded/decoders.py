"""Computes the next-token logits of many sequences: batched in KV-cache slots, or one by one."""

import inspect
from collections.abc import Mapping
from itertools import compress
from typing import Any, Protocol

import torch
from torch import Tensor

from driftline.core import progress
from driftline.core.errors import one_line
from driftline.core.records import shared_prefix
from driftline.models.packing import (
    decoder_of,
    disagreement,
    packing_obstacle,
    plain_logprobs,
    probe_sequences,
    short_windows,
)
from driftline.models.recurrence import follow_layouts, recurrent_layers
from driftline.models.samplers.embedded.slots import Chunk, SlotCache

_MAX_STEP_TOKENS = 2048
"""Once a step holds this many tokens, no further prompt is added to it."""
_MIN_SHARED = 4
"""A prompt waits a step if another is about to compute at least this many of its tokens."""


class Decoder(Protocol):
    def step(self, sequences: Mapping[str, list[int]]) -> tuple[list[str], Tensor]:
        """Runs at least one of the sequences. Returns their names and next-token logits."""

    def forget(self, name: str) -> None: ...

    def clear(self) -> None: ...


class SlotDecoder:
    """Batches sequences, and reuses any prefix cached by an earlier turn or another rollout."""

    def __init__(self, model: Any, slots: int) -> None:
        self._model = model
        self._size = slots
        self._is_recurrent = bool(recurrent_layers(decoder_of(model)))
        self.clear()

    def clear(self) -> None:
        self._cache = SlotCache(self._size, self._is_recurrent)
        self._slots: dict[str, int] = {}
        self._free = set(range(self._size))

    def step(self, sequences: Mapping[str, list[int]]) -> tuple[list[str], Tensor]:
        while True:
            chunks = self._schedule(sequences)
            logits = self._cache.forward(self._model, list(chunks.values()))
            is_whole = [chunk.stop == len(sequences[name]) for name, chunk in chunks.items()]
            if names := list(compress(chunks, is_whole)):
                return names, logits if all(is_whole) else logits[is_whole]

    def forget(self, name: str) -> None:
        if name in self._slots:
            self._free.add(self._slots.pop(name))

    def _schedule(self, sequences: Mapping[str, list[int]]) -> dict[str, Chunk]:
        chunks: dict[str, Chunk] = {}
        prompts: list[list[int]] = []
        for name, ids in sequences.items():
            chunk = self._next_token(name, ids)
            if chunk is None and sum(len(c.ids) for c in chunks.values()) < _MAX_STEP_TOKENS:
                chunk = self._prefill(name, ids, prompts, busy=sequences)
                if chunk is not None:
                    prompts.append(ids)
            if chunk is not None:
                chunks[name] = chunk
        return chunks

    def _next_token(self, name: str, ids: list[int]) -> Chunk | None:
        slot = self._slots.get(name)
        if slot is None or not self._cache.can_continue(slot, ids[:-1]):
            return None
        return Chunk(slot, len(ids) - 1, ids[-1:])

    def _prefill(
        self, name: str, ids: list[int], under_way: list[list[int]], busy: Mapping[str, list[int]]
    ) -> Chunk | None:
        held = self._cache.matches(ids[:-1])  # the last token always runs, for its logits
        source = int(held.argmax())
        start = int(held[source])
        if any(shared_prefix(ids[:-1], other) >= start + _MIN_SHARED for other in under_way):
            return None
        if name not in self._slots:
            if not self._free:
                idle = next((other for other in self._slots if other not in busy), None)
                if idle is None:
                    return None
                self.forget(idle)
            self._slots[name] = source if source in self._free else min(self._free)
            self._free.remove(self._slots[name])
        slot = self._slots[name]
        if held[slot] < start:
            self._cache.copy(source, slot, slice(int(held[slot]), start))
        stop = len(ids)
        if self._is_recurrent:  # a state cannot be rewound, so pause where another can copy it
            others = (other[:-1] for key, other in busy.items() if key not in self._slots)
            shared = (shared_prefix(ids, other) for other in others)
            stop = min((n for n in shared if n >= start + _MIN_SHARED), default=stop)
        return Chunk(slot, start, ids[start:stop])


class PlainDecoder:
    """One forward pass for each sequence, on the model's own kind of cache."""

    def __init__(self, model: Any) -> None:
        self._model = model
        accepted = inspect.signature(model.forward).parameters
        # The argument's name depends on the model and on the release of transformers.
        names = ("cache", "past_key_values", "cache_params")
        self._cache_name = next((name for name in names if name in accepted), None)
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        self._held: dict[str, tuple[list[int], Any]] = {}

    def step(self, sequences: Mapping[str, list[int]]) -> tuple[list[str], Tensor]:
        return list(sequences), torch.stack([self._logits(*item) for item in sequences.items()])

    def forget(self, name: str) -> None:
        self._held.pop(name, None)

    def clear(self) -> None:
        self._held.clear()

    def _logits(self, name: str, ids: list[int]) -> Tensor:
        held, cache = self._held.pop(name, ([], None))
        # Recurrent caches cannot be cut back, and some take only one token at a time.
        resumed = {self._cache_name: cache} if self._cache_name and held == ids[:-1] else {}
        new = torch.tensor([ids[-1:] if resumed else ids], device=self._model.device)
        output = self._model(input_ids=new, use_cache=True, **self._options, **resumed)
        if self._cache_name and (cache := output.get(self._cache_name)) is not None:
            self._held[name] = (list(ids), cache)
        logits: Tensor = output.logits[0, -1]
        return logits


@torch.inference_mode()
def choose_decoder(model: Any, slots: int) -> Decoder:
    obstacle = packing_obstacle(model) or _mismatch(model)
    if obstacle is None:
        return SlotDecoder(model, slots)
    progress.say(f"Sampling one sequence at a time, because {obstacle}. vLLM would be faster.")
    return PlainDecoder(model)


def _mismatch(model: Any) -> str | None:
    """Checks a prefill step and a decode step against plain forward passes. None if equal."""
    probes = probe_sequences(model)
    prompts = [Chunk(slot, 0, ids[:-2]) for slot, ids in enumerate(probes)]
    tokens = [Chunk(slot, len(ids) - 2, ids[-2:-1]) for slot, ids in enumerate(probes)]
    follow_layouts(model)

    def plain() -> Tensor:
        return torch.cat([plain_logprobs(model, ids)[-2:] for ids in probes])

    with short_windows(model):
        try:
            cache = SlotCache(len(probes))
            logits = torch.stack([cache.forward(model, chunks) for chunks in (prompts, tokens)], 1)
        except Exception as error:
            return f"the model cannot run packed ({one_line(error)})"
        targets = torch.tensor([ids[-2:] for ids in probes], device=model.device)
        packed = logits.float().log_softmax(-1).gather(2, targets[..., None]).flatten()
        return disagreement(model, packed, plain, model.dtype)
