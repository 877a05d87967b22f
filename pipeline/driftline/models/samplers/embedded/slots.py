"""The embedded sampler's KV cache, with one slot per trajectory, and its forward pass.

All new tokens of a step, from prompts and from replies in progress, go through the model as one
row without padding. Only attention, convolutions and recurrences need to know each token's slot.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from driftline.models.layout import AttentionScores, Layout, Recurrence, Visibility, additive

_GROWTH = 64
_FIRST_SLOTS = 16


@dataclass(frozen=True)
class Chunk:
    """New tokens for one slot, which follow the first `start` tokens cached there."""

    slot: int
    start: int
    ids: Sequence[int]

    @property
    def stop(self) -> int:
        return self.start + len(self.ids)


class SlotCache:
    """Attention's keys and values, and the states of convolutions and recurrences, by layer."""

    def __init__(self, slots: int, is_recurrent: bool = False) -> None:
        self.ids = np.full((slots, _GROWTH), -1)
        """The tokens cached in each slot, padded with -1."""
        self._is_recurrent = is_recurrent
        self._layers: dict[int, list[Tensor]] = {}  # keys and values: [slot, head, position, dim]
        self._states: dict[int, Tensor] = {}  # [slot, ...], after the slot's last token
        self._capacity = 0

    def matches(self, ids: Sequence[int]) -> np.ndarray:
        """For each slot, the length of the prefix of `ids` that it has cached."""
        width = min(len(ids), self.ids.shape[1])
        same = self.ids[:, :width] == np.asarray(ids[:width])
        shared = np.asarray(same.cumprod(axis=1).sum(axis=1))
        if self._is_recurrent:  # a state stands for all of a slot's tokens, and for no fewer
            shared[shared < (self.ids >= 0).sum(axis=1)] = 0
        return shared

    def can_continue(self, slot: int, ids: list[int]) -> bool:
        """Whether the slot has all of `ids` cached and can continue from there."""
        held = self.ids[slot, : len(ids) + 1].tolist()
        has_gone_on = self._is_recurrent and held[len(ids) :] not in ([], [-1])
        return bool(held[: len(ids)] == ids) and not has_gone_on

    def copy(self, source: int, target: int, span: slice) -> None:
        self.ids[target, span] = self.ids[source, span]
        self.ids[target, span.stop :] = -1
        self._reserve(target)
        for layer in self._layers.values():
            for held in self._enlarged(layer):
                held[target, :, span] = held[source, :, span]
        for number, like in self._states.items():
            states = self.states(number, like)
            states[target] = states[source]

    def forward(self, model: Any, chunks: Sequence[Chunk]) -> Tensor:
        """Runs the chunks and returns the logits after each one's last token."""
        needed = max(chunk.stop for chunk in chunks)
        if needed > self.ids.shape[1]:
            extra = needed - self.ids.shape[1] + max(_GROWTH, needed // 4)
            self.ids = np.pad(self.ids, ((0, 0), (0, extra)), constant_values=-1)
        for chunk in chunks:
            self._reserve(chunk.slot)
            self.ids[chunk.slot, chunk.start :] = -1
            self.ids[chunk.slot, chunk.start : chunk.stop] = chunk.ids
        if fresh := [chunk.slot for chunk in chunks if chunk.start == 0]:
            for number, like in self._states.items():
                self.states(number, like)[fresh] = 0
        step = _Step(self, chunks, model.device)
        logits: Tensor = step.run(model, logits_to_keep=step.last_tokens).logits[0]
        return logits

    def keys_and_values(self, layer: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """One layer's cached keys and values, allocated or grown to fit the slots in use."""
        if layer not in self._layers:
            self._layers[layer] = [t.new_zeros(0, t.shape[1], 0, t.shape[3]) for t in (key, value)]
        return self._enlarged(self._layers[layer])

    def states(self, layer: int, like: Tensor) -> Tensor:
        """One layer's states, grown likewise. `like` gives their dtype and trailing shape."""
        held = self._states.get(layer, like[:0])
        if len(held) < self._capacity:
            added = held.new_zeros(self._capacity - len(held), *held.shape[1:])
            self._states[layer] = torch.cat([held, added])
        return self._states[layer]

    def states_of(self, layer: int, slots: Tensor) -> Tensor | None:
        """One layer's states in the given slots. None until the layer has run once."""
        return self.states(layer, self._states[layer])[slots] if layer in self._states else None

    def _reserve(self, slot: int) -> None:
        """Makes room for a slot. Allocating all slots at once would dominate a small job."""
        if slot >= self._capacity:
            self._capacity = min(len(self.ids), max(slot + 1, 2 * self._capacity, _FIRST_SLOTS))

    def _enlarged(self, layer: list[Tensor]) -> list[Tensor]:
        for place, old in enumerate(layer):
            slots, heads, width, size = old.shape
            if (slots, width) != (self._capacity, self.ids.shape[1]):
                layer[place] = old.new_zeros(self._capacity, heads, self.ids.shape[1], size)
                layer[place][:slots, :, :width] = old
        return layer


class _Step(Layout):
    """One forward pass. Single tokens (decodes) run as a batch, longer chunks (prefills) alone."""

    def __init__(self, cache: SlotCache, chunks: Sequence[Chunk], device: torch.device) -> None:
        def tensor(values: Sequence[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.long, device=device)

        self._cache = cache
        self._masks: dict[Visibility, list[Tensor]] = {}  # built once for each kind of layer
        ends = list(accumulate(len(chunk.ids) for chunk in chunks))
        self.ids = tensor([token for chunk in chunks for token in chunk.ids])
        self.positions = tensor([place for c in chunks for place in range(c.start, c.stop)])
        self.last_tokens = tensor(ends) - 1
        self._chunk_of = tensor([number for number, chunk in enumerate(chunks) for _ in chunk.ids])
        self._slots = tensor([chunk.slot for chunk in chunks])[self._chunk_of]
        spans = [(c.slot, slice(e - len(c.ids), e)) for c, e in zip(chunks, ends, strict=True)]
        self._prefills = [(slot, span) for slot, span in spans if span.stop - span.start > 1]
        self._decodes = tensor([span.start for _, span in spans if span.stop - span.start == 1])
        if len(self._decodes):
            slots = self._slots[self._decodes]
            highest = int(slots.max()) + 1
            # Reading a few idle slots in place is cheaper than copying the busy ones out.
            in_place = 3 * len(slots) >= highest
            self._read: slice | Tensor = slice(highest) if in_place else slots
            self._rows = slots if in_place else torch.arange(len(slots), device=device)
            self._newest = slots.new_zeros(highest if in_place else len(slots))
            self._newest[self._rows] = self.positions[self._decodes]

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        visibility: Visibility,
        scoring: AttentionScores,
    ) -> Tensor:
        keys, values = self._cache.keys_and_values(self.next_call(), key, value)
        keys[self._slots, :, self.positions] = key[0].transpose(0, 1)
        values[self._slots, :, self.positions] = value[0].transpose(0, 1)
        if visibility not in self._masks:
            self._masks[visibility] = self._masks_for(visibility, query.dtype)
        masks = self._masks[visibility]
        _, heads, tokens, size = query.shape
        output = query.new_empty(tokens, heads, value.shape[3])
        for (slot, span), mask in zip(self._prefills, masks, strict=False):
            held = (slice(slot, slot + 1), slice(None), slice(mask.shape[1]))
            attended = scoring.attend(query[:, :, span], keys[held], values[held], mask)
            output[span] = attended[0].transpose(0, 1)
        if len(self._decodes):
            mask = masks[-1][:, None, None]
            queries = query.new_zeros(len(mask), heads, 1, size)
            queries[self._rows, :, 0] = query[0].transpose(0, 1)[self._decodes]
            read = (self._read, slice(None), slice(mask.shape[3]))
            attended = scoring.attend(queries, keys[read], values[read], mask)
            output[self._decodes] = attended[self._rows, :, 0]
        return output[None]

    def windows(self, inputs: Tensor, width: int) -> Tensor:
        kept, slots = width - 1, self._slots[self.last_tokens]
        history = self._cache.states(self.next_call(), inputs.new_empty(0, kept, inputs.shape[1]))
        # One row in which each chunk's tokens stand after what its slot has kept.
        places = torch.arange(len(inputs), device=inputs.device) + kept * (self._chunk_of + 1)
        row = inputs.new_empty(len(inputs) + kept * len(slots), inputs.shape[1])
        is_kept = torch.ones_like(row[:, 0], dtype=torch.bool).index_fill_(0, places, False)
        row[places], row[is_kept] = inputs, history[slots].flatten(0, 1)
        windows = row[places[:, None] + torch.arange(-kept, 1, device=inputs.device)]
        history[slots] = windows[self.last_tokens, 1:]
        return windows

    def scan(self, recurrence: Recurrence, inputs: list[Tensor]) -> Tensor:
        layer, places = self.next_call(), torch.arange(len(self.ids), device=self.ids.device)
        batches = [places[None, span] for _, span in self._prefills]  # each is [chunk, token]
        batches += [self._decodes[:, None]] if len(self._decodes) else []
        outputs = []
        for batch in batches:
            slots = self._slots[batch[:, 0]]
            before = self._cache.states_of(layer, slots)
            output, after = recurrence([tensor[0, batch] for tensor in inputs], before)
            self._cache.states(layer, after)[slots] = after
            outputs.append(output.flatten(0, 1))
        order = torch.cat([batch.flatten() for batch in batches]).argsort()
        return torch.cat(outputs)[None, order]

    def _masks_for(self, visibility: Visibility, dtype: torch.dtype) -> list[Tensor]:
        """The [query, position] mask of each prefill, and then one for all the decodes."""
        queries = [self.positions[span] for _, span in self._prefills]
        masks = []
        for positions in [*queries, self._newest] if len(self._decodes) else queries:
            columns = torch.arange(int(positions.max()) + 1, device=positions.device)
            masks.append(additive(visibility(positions[:, None], columns), dtype))
        return masks
