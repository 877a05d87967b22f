"""Forward passes on a prefix tree or on padded rows, and how each splits its rows."""

import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from driftline.models.layout import additive
from driftline.models.packing import decoder_of
from driftline.training.flex import FlexTreeLayout
from driftline.training.head import head_logprobs, log_softmax
from driftline.training.layouts import ChunkedTreeLayout, TreeLayout
from driftline.training.tree import PrefixTree
from driftline.training.trunk import Trunk
from driftline.training.walk import Branch, Part, Unit, plan_walk, split_tree

_IMBALANCE = 0.01
"""How far the busiest rank's tokens may exceed those of the best split, as a fraction."""
NO_TRUNK = Trunk()


def pad(rows: Sequence[Sequence[int]], value: int, device: torch.device) -> Tensor:
    padded = np.full((len(rows), max(map(len, rows))), value)  # numpy reads lists faster
    for row, own in zip(padded, rows, strict=True):
        row[: len(own)] = own
    return torch.from_numpy(padded).to(device)


class Forward(ABC):
    name: str
    default_budget: int
    """Tokens in a micro-batch, unless the recipe says otherwise."""
    temperature: float = 1.0

    @abstractmethod
    def logprobs(
        self, model: Any, sequences: Sequence[list[int]], scored: Tensor, trunk: Trunk = NO_TRUNK
    ) -> Tensor:
        """[row, token] in float32: each token's log-probability where `scored`, and 0 elsewhere."""

    @abstractmethod
    def split(self, units: Sequence[Unit], budget: int) -> Iterator[Part]:
        """Micro-batches that hold at most `budget` tokens. A unit over the budget goes alone."""

    def walk(self, units: Sequence[Unit], budget: int) -> Iterator[Branch]:
        """The micro-batches of `split`, with any trunks that they can share."""
        return self.without_trunks(units, budget)

    def without_trunks(self, units: Sequence[Unit], budget: int) -> Iterator[Branch]:
        return (Branch(*part) for part in self.split(units, budget))

    @abstractmethod
    def shares(self, units: Sequence[Unit], count: int) -> list[list[int]]:
        """Splits the unit numbers among `count` ranks, with about equal tokens for each."""


class TreeForward(Forward):
    """Computes each shared prefix once, and the output head only where a token is scored.

    Attention runs in chunks, and costs about as much as on the tree's paths.
    """

    name = "tree"
    layout: ClassVar[type[TreeLayout]] = ChunkedTreeLayout

    def __init__(self, on_gpu: bool = False) -> None:
        self.default_budget = 8192 if on_gpu else 2048
        self._pass_cost = 1024 if on_gpu else 64  # tokens that take as long as starting a pass

    def logprobs(
        self, model: Any, sequences: Sequence[list[int]], scored: Tensor, trunk: Trunk = NO_TRUNK
    ) -> Tensor:
        inputs = [ids[:-1] for ids in sequences]  # last tokens predict nothing
        tree = PrefixTree.build(inputs, model.device)
        decoded = self.decode(decoder_of(model), tree, trunk)
        rows, columns = scored.nonzero(as_tuple=True)
        nodes = tree.paths[rows, columns - 1]
        targets = pad(sequences, 0, model.device)[rows, columns]
        values = head_logprobs(model, decoded, nodes, targets, self.temperature)
        return values.new_zeros(scored.shape).index_put((rows, columns), values)

    def split(self, units: Sequence[Unit], budget: int) -> Iterator[Part]:
        return split_tree(units, budget, self._cost_of_a_pass(budget))

    def walk(self, units: Sequence[Unit], budget: int) -> Iterator[Branch]:
        return plan_walk(units, list(self.split(units, budget)), self._cost_of_a_pass(budget))

    def _cost_of_a_pass(self, budget: int) -> int:
        return min(self._pass_cost, budget // 8)

    def extend(self, model: Any, trunk: Trunk, prefix: list[int]) -> Trunk:
        """Computes a longer trunk, on top of one that `prefix` begins with."""
        longer, tree = Trunk(len(prefix)), PrefixTree.build([prefix], model.device)
        self.layout(tree, trunk, longer).decode(decoder_of(model))
        return longer

    def shares(self, units: Sequence[Unit], count: int) -> list[list[int]]:
        """Bisects for the smallest budget that gives `count` batches. Few prefixes are repeated."""
        if count == 1:
            return [list(range(len(units)))]
        parts = list(split_tree(units, sys.maxsize, sys.maxsize))
        low, high = 0, sum(tokens for _, tokens in parts)
        while high - low > max(1, _IMBALANCE * high):
            middle = (low + high) // 2
            if len(tried := list(split_tree(units, middle, sys.maxsize))) <= count:
                parts, high = tried, middle
            else:
                low = middle
        return [numbers for numbers, _ in parts] + [[]] * (count - len(parts))

    def decode(self, decoder: Any, tree: PrefixTree, trunk: Trunk) -> Any:
        """The decoder's output, with a hidden state for each node."""
        return self.layout(tree, trunk).decode(decoder)


class FlexTreeForward(TreeForward):
    """Runs the tree with FlexAttention, which skips fully masked blocks."""

    name = "flex_tree"
    layout = FlexTreeLayout


class DenseTreeForward(TreeForward):
    """Runs the tree with a quadratic mask, for models whose attention cannot be replaced."""

    name = "dense_tree"

    def __init__(self, on_gpu: bool = False) -> None:
        super().__init__(on_gpu)
        self.default_budget //= 2

    def walk(self, units: Sequence[Unit], budget: int) -> Iterator[Branch]:
        return self.without_trunks(units, budget)  # such attention gives us no keys to hold

    def decode(self, decoder: Any, tree: PrefixTree, trunk: Trunk) -> Any:
        nodes = torch.arange(len(tree.ids), device=tree.ids.device)
        mask = additive(tree.sees(nodes[:, None], nodes), decoder.dtype)[None, None]
        inputs = {"input_ids": tree.ids[None], "position_ids": tree.depths[None]}
        return decoder(**inputs, attention_mask=mask, use_cache=False)


class PaddedForward(Forward):
    """The model's own forward pass on right-padded rows, which is right for any causal model."""

    name = "padded"
    default_budget = 2048

    def logprobs(
        self, model: Any, sequences: Sequence[list[int]], scored: Tensor, trunk: Trunk = NO_TRUNK
    ) -> Tensor:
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

    def split(self, units: Sequence[Unit], budget: int) -> Iterator[Part]:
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
