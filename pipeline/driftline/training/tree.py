"""Sequences merged into a prefix tree and laid out as one row."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from driftline.records import shared_prefix


@dataclass(frozen=True)
class PrefixTree:
    """Nodes in depth-first order, so node j is an ancestor of node i when j <= i < ends[j]."""

    ids: Tensor
    depths: Tensor
    ends: Tensor
    paths: Tensor
    """[sequence, position]: the node that holds each token, and 0 past a sequence's end."""

    @classmethod
    def build(
        cls, sequences: Sequence[list[int]], device: torch.device, multiple_of: int = 1
    ) -> "PrefixTree":
        """Filler nodes, each a tree of its own, round the length up to `multiple_of`."""
        ids: list[int] = []
        depths: list[int] = []
        ends: list[int] = []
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
            paths[row, : len(path)] = torch.tensor(path)
            previous = sequence
        for node in path:
            ends[node] = len(ids)
        filler = -len(ids) % multiple_of
        ends += range(len(ids) + 1, len(ids) + filler + 1)
        columns = (ids + [0] * filler, depths + [0] * filler, ends)
        ids_, depths_, ends_ = (torch.tensor(column, device=device) for column in columns)
        return cls(ids_, depths_, ends_, paths.to(device))

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        """Whether node `query` attends to node `key`: itself and its ancestors."""
        return (key <= query) & (query < self.ends[key])

    def mask(self, queries: Tensor, keys: Tensor, dtype: torch.dtype) -> Tensor:
        """Additive, since eager attention would add a boolean mask as ones and zeros."""
        mask = torch.zeros(len(queries), len(keys), dtype=dtype, device=keys.device)
        return mask.masked_fill_(~self.sees(queries[:, None], keys), torch.finfo(dtype).min)
