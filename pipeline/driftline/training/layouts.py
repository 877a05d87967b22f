"""Runs attention, convolutions and recurrences on a prefix tree: a node sees only its ancestors."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from torch.nn.functional import pad
from transformers import AttentionInterface

from driftline.models.layout import AttentionScores, Layout, Recurrence, Visibility, additive
from driftline.training.tree import PrefixTree

FLEX_BLOCK = 128
_MIN_CHUNK = 192
"""From this many queries on, torch's CPU kernel takes wider blocks."""
_MAX_KEY_COPIES = 8
"""Bounds how often a deep tree's keys are copied, by making its chunks longer."""


class TreeLayout(Layout):
    def __init__(self, tree: PrefixTree) -> None:
        self.ids, self.positions = tree.ids, tree.depths
        self._tree = tree
        self._nodes = torch.arange(len(tree.ids), device=tree.ids.device)
        self._masks: dict[Visibility, Any] = {}  # built once for each kind of layer

    def sees(self, visibility: Visibility, query: Tensor, key: Tensor) -> Tensor:
        """Whether node `query` attends to node `key`."""
        return self._tree.sees(query, key) & visibility(self.positions[query], self.positions[key])

    def windows(self, inputs: Tensor, width: int) -> Tensor:
        # A row of zeros is added as the parent of the roots, and of itself.
        parents = pad(self._tree.parents, (0, 1), value=-1) % (len(inputs) + 1)
        ancestors = [self._nodes]
        while len(ancestors) < width:
            ancestors.insert(0, parents[ancestors[0]])
        padded = pad(inputs, (0, 0, 0, 1))
        nodes = torch.stack(ancestors, dim=1).flatten()
        return padded.index_select(0, nodes).view(len(inputs), width, -1)

    def scan(self, recurrence: Recurrence, inputs: list[Tensor]) -> Tensor:
        """Each unbranched segment starts from the state in which its parent segment ended."""
        lengths = [len(nodes) for nodes, _ in self._tree.segments]
        pieces = zip(*(tensor.split(lengths, 1) for tensor in inputs), strict=True)
        outputs: list[Tensor] = []
        state_after: dict[int, Tensor] = {}
        for (nodes, parent), piece in zip(self._tree.segments, pieces, strict=True):
            output, state_after[nodes[-1]] = recurrence(list(piece), state_after.get(parent))
            outputs.append(output)
        return torch.cat(outputs, dim=1)


@dataclass(frozen=True)
class _Chunks:
    size: int
    keys: Tensor
    """The nodes that each chunk of queries can see, one chunk after another."""
    masks: list[Tensor]


class ChunkedTreeLayout(TreeLayout):
    """Attends in chunks of queries, each of which reads only the keys that it can see."""

    def attend(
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
        size = max(_MIN_CHUNK, int(self.positions.max()) // _MAX_KEY_COPIES)
        keys, masks = [], []
        for queries in self._nodes.split(size):
            # In depth-first order, a run of nodes sees only itself and its first node's ancestors.
            ancestors = self._nodes[self._tree.sees(queries[0], self._nodes)]
            candidates = torch.cat([ancestors, queries[1:]])
            visible = self.sees(visibility, queries[:, None], candidates)
            is_read = visible.any(dim=0)
            keys.append(candidates[is_read])
            masks.append(additive(visible[:, is_read], dtype))
        return _Chunks(size, torch.cat(keys), masks)


class FlexTreeLayout(TreeLayout):
    """Attends with FlexAttention. The row's length must be a multiple of `FLEX_BLOCK`."""

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        visibility: Visibility,
        scoring: AttentionScores,
    ) -> Tensor:
        if visibility not in self._masks:
            self._masks[visibility] = self.block_mask(visibility)
        layer = SimpleNamespace(training=torch.is_grad_enabled())  # the only attribute that is read
        options = {"scaling": scoring.scale, "softcap": scoring.soft_cap, "s_aux": scoring.sinks}
        flex_attention = AttentionInterface()["flex_attention"]
        output: Tensor
        output, _ = flex_attention(layer, query, key, value, self._masks[visibility], **options)
        return output

    def block_mask(self, visibility: Visibility) -> BlockMask:
        size = len(self.ids)
        return create_block_mask(
            lambda _row, _head, query, key: self.sees(visibility, query, key),
            *(None, None, size, size),
            device=self.ids.device,
        )
