"""Plans a depth-first walk over a prefix tree that is too large for one micro-batch.

The tree is cut into micro-batches of neighbouring branches. What a micro-batch shares with later
ones is computed as a stack of trunks, which are held until the last of those is done. So a prefix
is computed once, and only one path's activations exist at a time.
"""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from driftline.core.records import shared_prefix

Unit = Sequence[list[int]]
"""Sequences that must go through the model together, such as both sides of a pair."""
Part = tuple[list[int], int]
"""A micro-batch: its units' numbers, and the tokens whose activations it needs."""


@dataclass(frozen=True)
class Branch:
    """A micro-batch, and the trunks that it stands on."""

    units: list[int]
    tokens: int
    """Those that are computed for it, in its new trunks too."""
    held_trunks: int = 0
    """How many of the earlier micro-batch's trunks it stands on."""
    new_trunks: Sequence[list[int]] = ()
    """Ever longer prefixes to compute first."""


def split_tree(units: Sequence[Unit], budget: int, pass_cost: int) -> Iterator[Part]:
    """Micro-batches in depth-first order. A unit over the budget goes alone.

    One is left short where filling it would repeat more than `pass_cost` tokens of a prefix.
    """
    order = sorted(range(len(units)), key=lambda number: min(units[number]))
    forks = _fork_depths([_stem(units[number]) for number in order])
    start = 0
    while start < len(order):
        inserted: list[list[int]] = []
        sizes = [_insert(inserted, units[order[start]])]
        end = start + 1
        while end < len(order) and forks[end] >= forks[start] - pass_cost:
            new = _insert(inserted, units[order[end]])
            if new and sizes[-1] + new > budget:
                break
            sizes.append(sizes[-1] + new)
            end += 1
        shallowest = min(forks[start + 1 : end + 1])
        while forks[end] > shallowest + pass_cost:
            end -= 1
        yield order[start:end], sizes[end - start - 1]
        start = end


def plan_walk(units: Sequence[Unit], parts: Sequence[Part], pass_cost: int) -> Iterator[Branch]:
    """Finds the trunks. One that would save `pass_cost` tokens or fewer is not worth its pass."""
    stems = [_stem([ids for number in numbers for ids in units[number]]) for numbers, _ in parts]
    forks = _fork_depths(stems)
    lengths = [0]
    for place, (numbers, tokens) in enumerate(parts):
        del lengths[bisect.bisect(lengths, forks[place]) :]
        held = len(lengths)
        # A trunk ends wherever a later micro-batch leaves this one's path.
        for depth in sorted(set(accumulate(forks[place + 1 :], min))):
            if depth > lengths[-1] + pass_cost:
                lengths.append(depth)
        new_trunks = [stems[place][:length] for length in lengths[held:]]
        yield Branch(numbers, tokens - lengths[held - 1], held - 1, new_trunks)


def _stem(sequences: Unit) -> list[int]:
    """The prefix that all share, short enough to leave each an input token and its target."""
    length = min(shared_prefix(min(sequences), max(sequences)), min(map(len, sequences)) - 2)
    return sequences[0][: max(0, length)]


def _fork_depths(stems: Sequence[list[int]]) -> list[int]:
    """How much each shares with the one before it. The first shares nothing, nor does the end."""
    return [0, *(shared_prefix(*neighbours) for neighbours in pairwise(stems)), 0]


def _insert(inserted: list[list[int]], unit: Unit) -> int:
    """Adds sequences to a sorted list, and returns how many nodes they add to its prefix tree."""
    new = 0
    for ids in (sequence[:-1] for sequence in unit):
        place = bisect.bisect(inserted, ids)
        neighbours = inserted[max(0, place - 1) : place + 1]
        new += len(ids) - max((shared_prefix(ids, other) for other in neighbours), default=0)
        inserted.insert(place, ids)
    return new
