"""Runs attention, convolutions and recurrences on a prefix tree: a node sees only its ancestors."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from driftline.models.layout import AttentionScores, Layout, Recurrence, Visibility, additive
from driftline.training.tree import PrefixTree
from driftline.training.trunk import Trunk

_MIN_CHUNK = 192
"""From this many queries on, torch's CPU kernel takes wider blocks."""
_MAX_KEY_COPIES = 8
"""Bounds how often a deep tree's keys are copied, by making its chunks longer."""


class TreeLayout(Layout):
    """The row holds the tree's nodes after those of `trunk`, with which every path must begin.

    If the tree is one path, it can fill `longer`, a trunk for later passes.
    """

    def __init__(self, tree: PrefixTree, trunk: Trunk, longer: Trunk | None = None) -> None:
        self.ids, self.positions = tree.ids[trunk.length :], tree.depths[trunk.length :]
        self._tree, self._trunk, self._longer = tree, trunk, longer
        self._nodes = torch.arange(len(tree.ids), device=tree.ids.device)
        self._masks: dict[Visibility, Any] = {}  # built once for each kind of layer

    def decode(self, decoder: Any) -> Any:
        """The decoder's output, with a hidden state for each of the tree's nodes."""
        output = self.run(decoder)
        output.last_hidden_state = self._after_the_trunk("hidden", output.last_hidden_state, 1)
        return output

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        visibility: Visibility,
        scoring: AttentionScores,
    ) -> Tensor:
        key, value = (self._after_the_trunk(self.next_call(), t, 2) for t in (key, value))
        return self.attend_to_all(query, key, value, visibility, scoring)

    @abstractmethod
    def attend_to_all(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        visibility: Visibility,
        scoring: AttentionScores,
    ) -> Tensor:
        """As `attend`, with the trunk's keys and values before the row's."""

    def windows(self, inputs: Tensor, width: int) -> Tensor:
        call, start = self.next_call(), self._trunk.length
        inputs = self._trunk.before(call, inputs, 0)
        if self._longer:
            self._longer.keep(call, inputs[-width:])
        parents = pad(self._tree.parents, (0, 1), value=-1)  # -1 is its own parent
        ancestors = [self._nodes[start:]]
        while len(ancestors) < width:
            ancestors.insert(0, parents[ancestors[0]])
        # Of the trunk, only the last inputs are here. A row of zeros after them all stands for -1.
        nodes = torch.stack(ancestors, dim=1).flatten()
        rows = torch.where(nodes < 0, len(inputs), nodes - (len(self._nodes) - len(inputs)))
        return pad(inputs, (0, 0, 0, 1)).index_select(0, rows).view(len(self.ids), width, -1)

    def scan(self, recurrence: Recurrence, inputs: list[Tensor]) -> Tensor:
        """Each unbranched segment starts from the state in which its parent segment ended."""
        call, segments = self.next_call(), self._tree.segments(self._trunk.length)
        lengths = [len(nodes) for nodes, _ in segments]
        pieces = zip(*(tensor.split(lengths, 1) for tensor in inputs), strict=True)
        outputs: list[Tensor] = []
        state_after = {self._trunk.length - 1: self._trunk.get(call)}
        for (nodes, parent), piece in zip(segments, pieces, strict=True):
            output, state = recurrence(list(piece), state_after.get(parent))
            state_after[nodes[-1]] = state
            outputs.append(output)
        if self._longer:
            self._longer.keep(call, state)
        return torch.cat(outputs, dim=1)

    def _after_the_trunk(self, name: object, tensor: Tensor, dim: int) -> Tensor:
        whole = self._trunk.before(name, tensor, dim)
        if self._longer:
            self._longer.keep(name, whole)
        return whole


@dataclass(frozen=True)
class _Chunks:
    size: int
    keys: Tensor
    """The nodes that each chunk of queries can see, one chunk after another."""
    masks: list[Tensor]


class ChunkedTreeLayout(TreeLayout):
    """Attends in chunks of queries, each of which reads only the keys that it can see."""

    def attend_to_all(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        visibility: Visibility,
        scoring: AttentionScores,
    ) -> Tensor:
        if visibility not in self._masks:
            self._masks[visibility] = self._chunks(visibility, query.dtype)
        chunks: _Chunks = self._masks[visibility]
        widths = [mask.shape[1] for mask in chunks.masks]
        keys, values = (t.index_select(2, chunks.keys).split(widths, 2) for t in (key, value))
        parts = zip(query.split(chunks.size, 2), keys, values, chunks.masks, strict=True)
        return torch.cat([scoring.attend(*part).transpose(1, 2) for part in parts], dim=1)

    def _chunks(self, visibility: Visibility, dtype: torch.dtype) -> _Chunks:
        tree, size = self._tree, max(_MIN_CHUNK, int(self.positions.max()) // _MAX_KEY_COPIES)
        keys, masks = [], []
        for queries in self._nodes[self._trunk.length :].split(size):
            # In depth-first order, a run of nodes sees only itself and its first node's ancestors.
            ancestors = self._nodes[tree.sees(queries[0], self._nodes)]
            candidates = torch.cat([ancestors, queries[1:]])
            visible = tree.sees(queries[:, None], candidates)
            visible &= visibility(tree.depths[queries, None], tree.depths[candidates])
            is_read = visible.any(dim=0)
            keys.append(candidates[is_read])
            masks.append(additive(visible[:, is_read], dtype))
        return _Chunks(size, torch.cat(keys), masks)
