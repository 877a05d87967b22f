"""Sequences merged into a prefix tree and laid out as one row."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from driftline.core.records import shared_prefix


@dataclass(frozen=True)
class PrefixTree:
    """Nodes in depth-first order, so node j is an ancestor of node i when j <= i < ends[j]."""

    ids: Tensor
    depths: Tensor
    ends: Tensor
    parents: Tensor
    """-1 for a root."""
    paths: Tensor
    """[sequence, position]: the node that holds each token, and 0 past a sequence's end."""

    @classmethod
    def build(
        cls, sequences: Sequence[list[int]], device: torch.device, multiple_of: int = 1
    ) -> "PrefixTree":
        """Builds the tree. A last branch of filler nodes pads it to a multiple of `multiple_of`."""
        ids: list[int] = []
        depths: list[int] = []
        ends: list[int] = []
        parents: list[int] = []
        paths = torch.zeros(len(sequences), max(map(len, sequences)), dtype=torch.long)
        path: list[int] = []
        previous: list[int] = []
        # In sorted order, a sequence shares its longest prefix with the one before it.
        for row in sorted(range(len(sequences)), key=sequences.__getitem__):
            sequence = sequences[row]
            shared = shared_prefix(previous, sequence)
            for node in path[shared:]:
                ends[node] = len(ids)
            path[shared:] = range(len(ids), len(ids) + len(sequence) - shared)
            ids += sequence[shared:]
            depths += range(shared, len(sequence))
            ends += [0] * (len(sequence) - shared)
            parents += [-1, *path][shared:-1]
            paths[row, : len(path)] = torch.tensor(path)
            previous = sequence
        for node in path:
            ends[node] = len(ids)
        if filler := -len(ids) % multiple_of:
            parents += [-1, *range(len(ids), len(ids) + filler - 1)]
            ids += [0] * filler
            depths += range(filler)
            ends += [len(ids)] * filler
        columns = ids, depths, ends, parents, paths
        return cls(*(torch.as_tensor(column, device=device) for column in columns))

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        """Whether node `query` attends to node `key`: itself and its ancestors."""
        return (key <= query) & (query < self.ends[key])

    @cached_property
    def segments(self) -> list[tuple[range, int]]:
        """The nodes in order, cut into runs without a branch, each with its first node's parent."""
        parents = self.parents.tolist()
        jumps = {node: up for node, up in enumerate(parents) if up != node - 1}
        cuts = {0, *jumps, *(parent + 1 for parent in jumps.values()), len(self.ids)}
        return [(range(start, end), parents[start]) for start, end in pairwise(sorted(cuts))]
