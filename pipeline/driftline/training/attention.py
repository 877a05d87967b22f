"""Attention over a prefix tree in chunks, each of which reads only the keys that it can see."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from driftline.training.tree import PrefixTree

ATTENTION = "driftline_tree"
_LEAST_CHUNK = 192
"""From this many queries on, torch's CPU kernel takes wider blocks."""
_MOST_COPIES = 8
"""Bounds how often a deep tree's keys are copied, by making its chunks longer."""


class Chunks:
    """In depth-first order, a run of nodes sees only itself and its first node's ancestors."""

    def __init__(self, tree: PrefixTree, dtype: torch.dtype) -> None:
        nodes = torch.arange(len(tree.ids), device=tree.ids.device)
        self._size = max(_LEAST_CHUNK, int(tree.depths.max()) // _MOST_COPIES)
        chunks = nodes.split(self._size)
        keys = [torch.cat([nodes[tree.sees(chunk[0], nodes)], chunk[1:]]) for chunk in chunks]
        self._masks = [tree.mask(*both, dtype) for both in zip(chunks, keys, strict=True)]
        self._keys, self._widths = torch.cat(keys), list(map(len, keys))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """From [1, head, node, dim] to [1, node, head, dim], as transformers expects."""
        keys, values = (t.index_select(2, self._keys).split(self._widths, 2) for t in (key, value))
        chunks = zip(query.split(self._size, 2), keys, values, self._masks, strict=True)
        outputs = [scaled_dot_product_attention(*c, scale=scale, enable_gqa=True) for c in chunks]
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> Any:
    if (chunks := options.pop("tree_chunks", None)) is None:  # any other use of the model
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **options)
    return chunks.attend(query, key, value, options.get("scaling")), None


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, AttentionMaskInterface()["sdpa"])
