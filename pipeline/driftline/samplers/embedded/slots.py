"""A key-value cache with one slot per trajectory, and the attention function that reads it.

All new tokens of a step, from prompts and from replies in progress, go through the model as one
row without padding. Only attention needs to know which token belongs to which slot.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

ATTENTION = "driftline_slots"
_GROWTH = 64
_FIRST_SLOTS = 16


@dataclass(frozen=True)
class Feed:
    """New tokens for one slot, to follow the first `start` that it holds."""

    slot: int
    start: int
    ids: Sequence[int]


class SlotCache:
    def __init__(self, slots: int) -> None:
        self.ids = np.full((slots, _GROWTH), -1)
        """The tokens whose keys and values each slot holds, then -1."""
        self._layers: dict[int, list[Tensor]] = {}  # keys and values: [slot, head, position, dim]
        self._height = 0

    def matches(self, ids: Sequence[int]) -> np.ndarray:
        """For each slot, how many leading tokens of `ids` it holds."""
        width = min(len(ids), self.ids.shape[1])
        same = self.ids[:, :width] == np.asarray(ids[:width])
        return np.asarray(same.cumprod(axis=1).sum(axis=1))

    def copy(self, source: int, target: int, span: slice) -> None:
        self.ids[target, span] = self.ids[source, span]
        self.ids[target, span.stop :] = -1
        self._use(target)
        for layer in self._layers.values():
            for held in self._enlarged(layer):
                held[target, :, span] = held[source, :, span]

    def forward(self, model: Any, feeds: Sequence[Feed]) -> Tensor:
        """Runs the feeds and returns the logits after each one's last token."""
        needed = max(feed.start + len(feed.ids) for feed in feeds)
        if needed > self.ids.shape[1]:
            extra = needed - self.ids.shape[1] + max(_GROWTH, needed // 4)
            self.ids = np.pad(self.ids, ((0, 0), (0, extra)), constant_values=-1)
        for feed in feeds:
            self._use(feed.slot)
            self.ids[feed.slot, feed.start :] = -1
            self.ids[feed.slot, feed.start : feed.start + len(feed.ids)] = feed.ids
        step = _Step(self, feeds, model.device)
        output = model(
            input_ids=step.ids[None],
            position_ids=step.positions[None],
            logits_to_keep=step.last_tokens,
            use_cache=False,
            slot_step=step,
        )
        logits: Tensor = output.logits[0]
        return logits

    def layer(self, index: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """One layer's keys and values, made or enlarged to fit the slots in use."""
        if index not in self._layers:
            self._layers[index] = [t.new_zeros(0, t.shape[1], 0, t.shape[3]) for t in (key, value)]
        keys, values = self._enlarged(self._layers[index])
        return keys, values

    def _use(self, slot: int) -> None:
        """Only slots in use take memory, which a small job would spend much of its time on."""
        if slot >= self._height:
            self._height = min(len(self.ids), max(slot + 1, 2 * self._height, _FIRST_SLOTS))

    def _enlarged(self, layer: list[Tensor]) -> list[Tensor]:
        for place, old in enumerate(layer):
            slots, heads, width, size = old.shape
            if (slots, width) != (self._height, self.ids.shape[1]):
                layer[place] = old.new_zeros(self._height, heads, self.ids.shape[1], size)
                layer[place][:slots, :, :width] = old
        return layer


class _Step:
    """The indices and masks of one forward pass, worked out once for all layers."""

    def __init__(self, cache: SlotCache, feeds: Sequence[Feed], device: torch.device) -> None:
        def tensor(values: Sequence[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.long, device=device)

        self._cache = cache
        ends = list(accumulate(len(feed.ids) for feed in feeds))
        self.ids = tensor([token for feed in feeds for token in feed.ids])
        self.positions = tensor([f.start + i for f in feeds for i in range(len(f.ids))])
        self.last_tokens = tensor(ends) - 1
        self._slots = tensor([feed.slot for feed in feeds for _ in feed.ids])
        columns = torch.arange(cache.ids.shape[1], device=device)

        self._runs = []  # a feed of several tokens attends on its own
        for feed, end in zip(feeds, ends, strict=True):
            if len(feed.ids) > 1:
                span = slice(end - len(feed.ids), end)
                mask = columns[: feed.start + len(feed.ids)] <= self.positions[span, None]
                self._runs.append((feed.slot, span, mask))

        # Feeds of one token attend as a batch.
        self._singles = tensor([e - 1 for f, e in zip(feeds, ends, strict=True) if len(f.ids) == 1])
        if len(self._singles):
            slots, positions = self._slots[self._singles], self.positions[self._singles]
            highest = int(slots.max()) + 1
            # Reading a few idle slots in place is cheaper than copying the busy ones out.
            in_place = 3 * len(slots) >= highest
            self._read: slice | Tensor = slice(highest) if in_place else slots
            self._rows = slots if in_place else torch.arange(len(slots), device=device)
            newest = positions.new_zeros(highest if in_place else len(slots))
            newest[self._rows] = positions
            self._mask = (columns[: int(positions.max()) + 1] <= newest[:, None])[:, None, None]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """From [1, head, token, dim] to [1, token, head, dim], as transformers expects."""
        keys, values = self._cache.layer(layer, key, value)
        keys[self._slots, :, self.positions] = key[0].transpose(0, 1)
        values[self._slots, :, self.positions] = value[0].transpose(0, 1)
        _, heads, tokens, _ = query.shape
        output = query.new_empty(tokens, heads, value.shape[3])
        for slot, span, mask in self._runs:
            held = (slice(slot, slot + 1), slice(None), slice(mask.shape[1]))
            output[span] = scaled_dot_product_attention(
                query[:, :, span], keys[held], values[held], mask, scale=scale, enable_gqa=True
            )[0].transpose(0, 1)
        if len(self._singles):
            rows, width = self._mask.shape[0], self._mask.shape[3]
            queries = query.new_zeros(rows, heads, query.shape[3])
            queries[self._rows] = query[0].transpose(0, 1)[self._singles]
            # Query heads that share a key head stand in as that head's positions: no key is copied.
            attended = scaled_dot_product_attention(
                queries.view(rows, keys.shape[1], -1, query.shape[3]),
                keys[self._read, :, :width],
                values[self._read, :, :width],
                self._mask,
                scale=scale,
            )
            output[self._singles] = attended.reshape(rows, heads, -1)[self._rows]
        return output[None]


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any
) -> tuple[Tensor, None]:
    for feature in ("softcap", "s_aux", "sliding_window"):
        if options.get(feature) is not None:
            raise NotImplementedError(f"attention with {feature}")
    scale = options.get("scaling") or query.shape[3] ** -0.5
    return options["slot_step"].attend(module.layer_idx, query, key, value, scale), None


AttentionInterface.register(ATTENTION, _attention)
