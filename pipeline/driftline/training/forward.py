"""Forward passes on a prefix tree or on padded rows, and the choice of one for a model."""

import bisect
import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from driftline.core import progress
from driftline.core.errors import one_line
from driftline.core.records import shared_prefix
from driftline.models.layout import additive
from driftline.models.packing import (
    decoder_of,
    disagreement,
    packing_obstacle,
    plain_logprobs,
    probe_sequences,
    short_windows,
    special_layers,
)
from driftline.models.recurrence import follow_layouts
from driftline.training.head import head_logprobs, log_softmax
from driftline.training.layouts import FLEX_BLOCK, ChunkedTreeLayout, FlexTreeLayout
from driftline.training.tree import PrefixTree

_IMBALANCE = 0.01
"""How far the busiest rank's tokens may exceed those of the best split, as a fraction."""
_SLOWER = {"tree": "without FlexAttention", "dense_tree": "with a dense tree mask"}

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
        """Splits the unit numbers among `count` ranks, with about equal tokens for each."""


class TreeForward(Forward):
    """Computes each shared prefix once, and the output head only where a token is scored.

    Attention runs in chunks, and costs about as much as on the tree's paths.
    """

    name = "tree"
    multiple_of = 1
    """The packed row is padded to a multiple of this length."""

    def __init__(self, default_budget: int) -> None:
        self.default_budget = default_budget

    def logprobs(self, model: Any, sequences: Sequence[list[int]], scored: Tensor) -> Tensor:
        inputs = [ids[:-1] for ids in sequences]  # last tokens predict nothing
        tree = PrefixTree.build(inputs, model.device, self.multiple_of)
        decoded = self.decode(decoder_of(model), tree)
        rows, columns = scored.nonzero(as_tuple=True)
        nodes = tree.paths[rows, columns - 1]
        targets = pad(sequences, 0, model.device)[rows, columns]
        values = head_logprobs(model, decoded, nodes, targets, self.temperature)
        return values.new_zeros(scored.shape).index_put((rows, columns), values)

    def split(self, units: Sequence[Unit], budget: int) -> Iterator[tuple[list[int], int]]:
        batch: list[int] = []
        inserted: list[list[int]] = []
        tokens = 0
        for number in sorted(range(len(units)), key=lambda number: min(units[number])):
            new = _insert(inserted, units[number])
            if batch and new and tokens + new > budget:
                yield batch, tokens
                batch, inserted, tokens = [], [], 0
                new = _insert(inserted, units[number])
            batch.append(number)
            tokens += new
        if batch:
            yield batch, tokens

    def shares(self, units: Sequence[Unit], count: int) -> list[list[int]]:
        """Bisects for the smallest budget that gives `count` batches. Few prefixes are repeated."""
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

    def decode(self, decoder: Any, tree: PrefixTree) -> Any:
        """The decoder's output, with a hidden state for each node."""
        return ChunkedTreeLayout(tree).run(decoder)


class FlexTreeForward(TreeForward):
    """Runs the tree with FlexAttention, which skips fully masked blocks."""

    name = "flex_tree"
    multiple_of = FLEX_BLOCK

    def decode(self, decoder: Any, tree: PrefixTree) -> Any:
        return FlexTreeLayout(tree).run(decoder)


class DenseTreeForward(TreeForward):
    """Runs the tree with a quadratic mask, for models whose attention cannot be replaced."""

    name = "dense_tree"

    def decode(self, decoder: Any, tree: PrefixTree) -> Any:
        nodes = torch.arange(len(tree.ids), device=tree.ids.device)
        mask = additive(tree.sees(nodes[:, None], nodes), decoder.dtype)[None, None]
        inputs = {"input_ids": tree.ids[None], "position_ids": tree.depths[None]}
        return decoder(**inputs, attention_mask=mask, use_cache=False)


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


def expected_path(model: Any) -> str:
    """Describes what `choose_forward` is likely to pick and why, without needing weights."""
    if obstacle := packing_obstacle(model):
        return f"padded rows, not a prefix tree, because {obstacle}"
    layers = ", ".join(special_layers(model)) or "full attention"
    return (
        f"a prefix tree, which suits its layers ({layers}), provided that the tree agrees with "
        "plain forward passes at start-up"
    )


def choose_forward(model: Any) -> Forward:
    """The first candidate that matches the model's own forward pass. A fallback is announced."""
    if (problem := packing_obstacle(model)) is None:
        follow_layouts(model)
        for forward in _candidates(model):
            if (mismatch := _mismatch(model, forward)) is None:
                if problem:
                    slower = _SLOWER[forward.name]
                    progress.say(f"Training {slower}, which is slower, because {problem}.")
                return forward
            problem = problem or mismatch
    progress.say(f"Training on padded rows, not a prefix tree, because {problem}.")
    return PaddedForward()


def _candidates(model: Any) -> list[TreeForward]:
    on_gpu = model.device.type == "cuda"
    candidates: list[TreeForward] = [FlexTreeForward(8192)] if on_gpu else []
    candidates.append(TreeForward(8192 if on_gpu else 2048))
    if not special_layers(model):  # one shared mask cannot express windows or recurrent state
        candidates.append(DenseTreeForward(4096 if on_gpu else 1024))
    return candidates


def _mismatch(model: Any, forward: TreeForward) -> str | None:
    probes, is_compiled = probe_sequences(model), isinstance(forward, FlexTreeForward)
    scored = pad([[0] + [1] * (len(ids) - 1) for ids in probes], 0, model.device).bool()
    with short_windows(model):
        plain = torch.cat([plain_logprobs(model, ids) for ids in probes])
        try:
            with torch.set_grad_enabled(is_compiled):
                packed = forward.logprobs(model, probes, scored)[scored]
            if is_compiled:  # such a kernel can work forwards and still fail backwards
                torch.autograd.grad(packed.sum(), model.get_input_embeddings().weight)
        except Exception as error:
            return f"the model cannot run that way ({one_line(error)})"
    return disagreement(model, packed.detach(), plain)


def _insert(inserted: list[list[int]], unit: Unit) -> int:
    """Adds sequences to a sorted list, and returns how many nodes they add to its prefix tree."""
    new = 0
    for ids in (sequence[:-1] for sequence in unit):
        place = bisect.bisect(inserted, ids)
        neighbours = inserted[max(0, place - 1) : place + 1]
        new += len(ids) - max((shared_prefix(ids, other) for other in neighbours), default=0)
        inserted.insert(place, ids)
    return new
