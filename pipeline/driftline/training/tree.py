"""Sequences merged into a prefix tree and laid out as one row."""

from collections.abc import Sequence
from dataclasses import dataclass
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
    def build(cls, sequences: Sequence[list[int]], device: torch.device) -> "PrefixTree":
        ids: list[int] = []
        depths: list[int] = []
        ends: list[int] = []
        parents: list[int] = []
        paths = torch.zeros(len(sequences), max(map(len, sequences)), dtype=torch.long)
        path: list[int] = []
        previous: list[int] = []
        # In sorted order, a sequence shares its longest prefix with the one before it.
        order = sorted(range(len(sequences)), key=sequences.__getitem__)
        for before, row in pairwise([order[0], *order]):
            sequence = sequences[row]
            shared, first = shared_prefix(previous, sequence), len(ids)
            for node in path[shared:]:
                ends[node] = first
            ids += sequence[shared:]
            path[shared:] = range(first, len(ids))
            depths += range(shared, len(sequence))
            ends += [0] * (len(sequence) - shared)
            parents += [-1, *path][shared:-1]
            paths[row, :shared] = paths[before, :shared]
            paths[row, shared : len(path)] = torch.arange(first, len(ids))
            previous = sequence
        for node in path:
            ends[node] = len(ids)
        columns = ids, depths, ends, parents, paths
        return cls(*(torch.as_tensor(column, device=device) for column in columns))

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        """Whether node `query` attends to node `key`: itself and its ancestors."""
        return (key <= query) & (query < self.ends[key])

    def segments(self, start: int) -> list[tuple[range, int]]:
        """The nodes from `start` on, in unbranched runs, each with its first node's parent."""
        parents = self.parents.tolist()
        jumps = {node: up for node, up in enumerate(parents) if up != node - 1}
        cuts = {start, *jumps, *(parent + 1 for parent in jumps.values()), len(self.ids)}
        return [(range(a, b), parents[a]) for a, b in pairwise(sorted(cuts)) if a >= start]
