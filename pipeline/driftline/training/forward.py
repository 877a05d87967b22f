"""Log-probabilities of chosen tokens, from a prefix tree or from padded rows."""

import bisect
import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from driftline import progress
from driftline.errors import one_line
from driftline.models.packing import (
    disagreement,
    packing_obstacle,
    plain_logprobs,
    probe_sequences,
)
from driftline.records import shared_prefix
from driftline.training.tree import PrefixTree

_LOGITS_PER_CHUNK = 2**25
_FLEX_BLOCK = 128

Unit = Sequence[list[int]]
"""Sequences that must go through the model together, such as both sides of a pair."""


def pad(rows: Sequence[Sequence[int]], value: int, device: torch.device) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], True, value).to(device)


class Forward(ABC):
    name: str
    default_budget: int
    """Tokens in a micro-batch, unless the recipe says otherwise."""

    @abstractmethod
    def logprobs(self, model: Any, sequences: Sequence[list[int]], scored: Tensor) -> Tensor:
        """[row, token] in float32: each token's log-probability where `scored`, and 0 elsewhere."""

    @abstractmethod
    def split(self, units: Sequence[Unit], budget: int) -> Iterator[tuple[list[int], int]]:
        """Micro-batches as (unit numbers, tokens computed). A unit over the budget goes alone."""


class TreeForward(Forward):
    """Computes each shared prefix once, and the output head only where a token is scored."""

    name = "tree"

    def __init__(self, default_budget: int) -> None:
        self.default_budget = default_budget

    def logprobs(self, model: Any, sequences: Sequence[list[int]], scored: Tensor) -> Tensor:
        tree = self._tree(
            [ids[:-1] for ids in sequences], model.device
        )  # last tokens predict nothing
        hidden = model.base_model(
            input_ids=tree.ids[None],
            position_ids=tree.depths[None],
            attention_mask=self._mask(tree, model.dtype),
            use_cache=False,
        ).last_hidden_state[0]
        rows, columns = scored.nonzero(as_tuple=True)
        nodes, slots = tree.paths[rows, columns - 1].unique(return_inverse=True)
        targets = pad(sequences, 0, model.device)[rows, columns]
        values = _head_logprobs(model.get_output_embeddings(), hidden[nodes], slots, targets)
        return values.new_zeros(scored.shape).index_put((rows, columns), values)

    def split(self, units: Sequence[Unit], budget: int) -> Iterator[tuple[list[int], int]]:
        batch: list[int] = []
        held: list[list[int]] = []
        tokens = 0
        for number in sorted(range(len(units)), key=lambda number: min(units[number])):
            new = _insert(held, units[number])
            if batch and new and tokens + new > budget:
                yield batch, tokens
                batch, held, tokens = [], [], 0
                new = _insert(held, units[number])
            batch.append(number)
            tokens += new
        if batch:
            yield batch, tokens

    def _tree(self, sequences: Sequence[list[int]], device: torch.device) -> PrefixTree:
        return PrefixTree.build(sequences, device)

    def _mask(self, tree: PrefixTree, dtype: torch.dtype) -> Any:
        nodes = torch.arange(len(tree.ids), device=tree.ids.device)
        # Additive, since eager attention would add a boolean mask as ones and zeros.
        mask = torch.zeros(len(nodes), len(nodes), dtype=dtype, device=nodes.device)
        return mask.masked_fill_(~tree.sees(nodes[:, None], nodes), torch.finfo(dtype).min)[
            None, None
        ]


class FlexTreeForward(TreeForward):
    """The same on FlexAttention, which skips masked blocks where a dense mask pays for them."""

    name = "flex_tree"

    def _tree(self, sequences: Sequence[list[int]], device: torch.device) -> PrefixTree:
        return PrefixTree.build(sequences, device, multiple_of=_FLEX_BLOCK)

    def _mask(self, tree: PrefixTree, dtype: torch.dtype) -> Any:
        size = len(tree.ids)
        return create_block_mask(
            lambda _row, _head, query, key: tree.sees(query, key),
            *(None, None, size, size),
            device=tree.ids.device,
        )


class PaddedForward(Forward):
    """The model's own forward pass on right-padded rows, which is right for any causal model."""

    name = "padded"
    default_budget = 2048

    def logprobs(self, model: Any, sequences: Sequence[list[int]], scored: Tensor) -> Tensor:
        ids = pad(sequences, 0, model.device)
        attended = pad([[1] * len(row) for row in sequences], 0, model.device)
        rows, columns = scored.nonzero(as_tuple=True)
        needed = ids.shape[1] - int(columns.min()) + 1
        can_skip = "logits_to_keep" in inspect.signature(type(model).forward).parameters
        options = {"logits_to_keep": needed} if can_skip else {}
        logits = model(input_ids=ids, attention_mask=attended, use_cache=False, **options).logits
        # Columns are counted from the right, since the first ones may have been skipped.
        logprobs = logits[rows, columns - 1 - ids.shape[1]].float().log_softmax(-1)
        values: Tensor = logprobs.gather(1, ids[rows, columns, None])[:, 0]
        return values.new_zeros(scored.shape).index_put((rows, columns), values)

    def split(self, units: Sequence[Unit], budget: int) -> Iterator[tuple[list[int], int]]:
        widths = [max(map(len, unit)) for unit in units]
        batch: list[int] = []
        height = 0
        for number in sorted(range(len(units)), key=lambda number: -widths[number]):
            if batch and (height + len(units[number])) * widths[batch[0]] > budget:
                yield batch, height * widths[batch[0]]
                batch, height = [], 0
            batch.append(number)
            height += len(units[number])
        if batch:
            yield batch, height * widths[batch[0]]


def choose_forward(model: Any) -> Forward:
    """The fastest forward pass that agrees with the model's own, which it is checked against."""
    obstacle = packing_obstacle(model)
    if obstacle is None:
        on_gpu = model.device.type == "cuda"
        if on_gpu:
            flex, attention = FlexTreeForward(8192), model.config._attn_implementation
            if (problem := _mismatch(model, flex, "flex_attention")) is None:
                return flex
            model.set_attn_implementation(attention)
            progress.say(f"Training with a dense tree mask, not FlexAttention, because {problem}.")
        dense = TreeForward(4096 if on_gpu else 1024)  # its mask costs the square of the row
        if (obstacle := _mismatch(model, dense)) is None:
            return dense
    progress.say(f"Training on padded rows, not a prefix tree, because {obstacle}.")
    return PaddedForward()


def _mismatch(model: Any, forward: Forward, attention: str | None = None) -> str | None:
    probes = probe_sequences(model)
    plain = torch.cat([plain_logprobs(model, ids) for ids in probes])
    scored = pad([[0] + [1] * (len(ids) - 1) for ids in probes], 0, model.device).bool()
    try:
        if attention:
            model.set_attn_implementation(attention)
        with torch.set_grad_enabled(attention is not None):
            packed = forward.logprobs(model, probes, scored)[scored]
        if attention:  # a compiled kernel can work forwards and still fail backwards
            torch.autograd.grad(packed.sum(), model.get_input_embeddings().weight)
    except Exception as error:
        return f"the model cannot run that way ({one_line(error)})"
    return disagreement(model, packed.detach(), plain)


def _insert(held: list[list[int]], unit: Unit) -> int:
    """Adds sequences to a sorted list, and returns how many nodes they add to its prefix tree."""
    new = 0
    for ids in (sequence[:-1] for sequence in unit):
        place = bisect.bisect(held, ids)
        neighbours = held[max(0, place - 1) : place + 1]
        new += len(ids) - max((shared_prefix(ids, other) for other in neighbours), default=0)
        held.insert(place, ids)
    return new


def _head_logprobs(head: Any, hidden: Tensor, slots: Tensor, targets: Tensor) -> Tensor:
    """log p(targets[i] | hidden[slots[i]]). Only one chunk of logits exists at a time."""

    def chunk_logprobs(states: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
        logprobs: Tensor = head(states).float().log_softmax(-1)
        return logprobs[rows, tokens]

    size = max(1, _LOGITS_PER_CHUNK // head.weight.shape[0])
    if len(hidden) <= size:
        return chunk_logprobs(hidden, slots, targets)
    values = hidden.new_zeros(len(targets), dtype=torch.float32)
    for start in range(0, len(hidden), size):
        inside = (slots >= start) & (slots < start + size)
        chunk = (hidden[start : start + size], slots[inside] - start, targets[inside])
        values = values.index_put(
            (inside,), checkpoint(chunk_logprobs, *chunk, use_reentrant=False)
        )
    return values
