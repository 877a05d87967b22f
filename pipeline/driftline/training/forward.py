"""Log-probabilities of chosen tokens, from a prefix tree or from padded rows."""

import bisect
import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.utils.rnn import pad_sequence

from driftline import progress
from driftline.errors import one_line
from driftline.models.packing import (
    disagreement,
    packing_obstacle,
    plain_logprobs,
    probe_sequences,
)
from driftline.records import shared_prefix
from driftline.training.attention import ATTENTION, Chunks
from driftline.training.head import head_logprobs, log_softmax
from driftline.training.tree import PrefixTree

_FLEX_BLOCK = 128
_IMBALANCE = 0.01
"""How far the largest share may lie above the least that is possible."""

Unit = Sequence[list[int]]
"""Sequences that must go through the model together, such as both sides of a pair."""


def pad(rows: Sequence[Sequence[int]], value: int, device: torch.device) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], True, value).to(device)


class Forward(ABC):
    name: str
    default_budget: int
    """Tokens in a micro-batch, unless the recipe says otherwise."""
    temperature: float = 1.0

    @abstractmethod
    def logprobs(self, model: Any, sequences: Sequence[list[int]], scored: Tensor) -> Tensor:
        """[row, token] in float32: each token's log-probability where `scored`, and 0 elsewhere."""

    @abstractmethod
    def split(self, units: Sequence[Unit], budget: int) -> Iterator[tuple[list[int], int]]:
        """Micro-batches as (unit numbers, tokens computed). A unit over the budget goes alone."""

    @abstractmethod
    def shares(self, units: Sequence[Unit], count: int) -> list[list[int]]:
        """Unit numbers in `count` parts of about equal tokens."""


class TreeForward(Forward):
    """Computes each shared prefix once, and the output head only where a token is scored."""

    name = "dense_tree"
    attention: str | None = None
    """The implementation that the model must be switched to."""

    def __init__(self, default_budget: int) -> None:
        self.default_budget = default_budget

    def logprobs(self, model: Any, sequences: Sequence[list[int]], scored: Tensor) -> Tensor:
        inputs = [ids[:-1] for ids in sequences]  # last tokens predict nothing
        tree = self._tree(inputs, model.device)
        hidden = model.base_model(
            input_ids=tree.ids[None],
            position_ids=tree.depths[None],
            use_cache=False,
            **self._masking(tree, model.dtype),
        ).last_hidden_state[0]
        rows, columns = scored.nonzero(as_tuple=True)
        nodes, slots = tree.paths[rows, columns - 1].unique(return_inverse=True)
        targets = pad(sequences, 0, model.device)[rows, columns]
        head = model.get_output_embeddings()
        values = head_logprobs(head, hidden[nodes], slots, targets, self.temperature)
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

    def shares(self, units: Sequence[Unit], count: int) -> list[list[int]]:
        """The least budget that `count` batches do with. Cuts between branches repeat little."""
        if count == 1:
            return [list(range(len(units)))]
        parts = list(self.split(units, sys.maxsize))
        low, high = 0, sum(tokens for _, tokens in parts)
        while high - low > max(1, _IMBALANCE * high):
            middle = (low + high) // 2
            if len(tried := list(self.split(units, middle))) <= count:
                parts, high = tried, middle
            else:
                low = middle
        return [numbers for numbers, _ in parts] + [[]] * (count - len(parts))

    def _tree(self, sequences: Sequence[list[int]], device: torch.device) -> PrefixTree:
        return PrefixTree.build(sequences, device)

    def _masking(self, tree: PrefixTree, dtype: torch.dtype) -> dict[str, Any]:
        nodes = torch.arange(len(tree.ids), device=tree.ids.device)
        return {"attention_mask": tree.mask(nodes, nodes, dtype)[None, None]}


class ChunkedTreeForward(TreeForward):
    """The same at about the cost of its paths, where a dense mask costs the square of the row."""

    name = "tree"
    attention = ATTENTION

    def _masking(self, tree: PrefixTree, dtype: torch.dtype) -> dict[str, Any]:
        # Told that nothing is padded, the model builds no mask of its own.
        unpadded = torch.ones_like(tree.ids)[None]
        return {"attention_mask": unpadded, "tree_chunks": Chunks(tree, dtype)}


class FlexTreeForward(TreeForward):
    """The same on FlexAttention, which skips the blocks that are masked."""

    name = "flex_tree"
    attention = "flex_attention"

    def _tree(self, sequences: Sequence[list[int]], device: torch.device) -> PrefixTree:
        return PrefixTree.build(sequences, device, multiple_of=_FLEX_BLOCK)

    def _masking(self, tree: PrefixTree, dtype: torch.dtype) -> dict[str, Any]:
        size = len(tree.ids)
        blocks = create_block_mask(
            lambda _row, _head, query, key: tree.sees(query, key),
            *(None, None, size, size),
            device=tree.ids.device,
        )
        return {"attention_mask": blocks}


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
        logprobs = log_softmax(logits[rows, columns - 1 - ids.shape[1]], self.temperature)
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

    def shares(self, units: Sequence[Unit], count: int) -> list[list[int]]:
        costs, loads = [sum(map(len, unit)) for unit in units], [0] * count
        parts: list[list[int]] = [[] for _ in loads]
        for number in sorted(range(len(units)), key=lambda number: -costs[number]):
            lightest = loads.index(min(loads))
            parts[lightest].append(number)
            loads[lightest] += costs[number]
        return parts


def choose_forward(model: Any) -> Forward:
    """The fastest forward pass that agrees with the model's own, which it is checked against."""
    if (obstacle := packing_obstacle(model)) is None:
        fast: TreeForward
        if model.device.type == "cuda":
            fast, dense = FlexTreeForward(8192), TreeForward(4096)
        else:
            fast, dense = ChunkedTreeForward(2048), TreeForward(1024)
        attention = model.config._attn_implementation
        if (problem := _mismatch(model, fast)) is None:
            return fast
        model.set_attn_implementation(attention)
        if (obstacle := _mismatch(model, dense)) is None:
            progress.say(f"Training with a dense tree mask, which is slower, because {problem}.")
            return dense
    progress.say(f"Training on padded rows, not a prefix tree, because {obstacle}.")
    return PaddedForward()


def _mismatch(model: Any, forward: TreeForward) -> str | None:
    probes, is_compiled = probe_sequences(model), isinstance(forward, FlexTreeForward)
    plain = torch.cat([plain_logprobs(model, ids) for ids in probes])
    scored = pad([[0] + [1] * (len(ids) - 1) for ids in probes], 0, model.device).bool()
    try:
        if forward.attention:
            model.set_attn_implementation(forward.attention)
        with torch.set_grad_enabled(is_compiled):
            packed = forward.logprobs(model, probes, scored)[scored]
        if is_compiled:  # such a kernel can work forwards and still fail backwards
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
