"""Attention on a prefix tree with FlexAttention, which skips blocks that no query sees."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from driftline.models.layout import AttentionScores, Visibility
from driftline.training.layouts import TreeLayout

BLOCK = 128
_QUERIES_AT_ONCE = 16 * BLOCK
"""Rows of the dense mask that exist at a time. All of them would take gigabytes on a long row."""
_MOST_KERNELS = 64
"""Past its limit of compilations, which is 8, torch would silently compute dense scores."""


class FlexTreeLayout(TreeLayout):
    def attend_to_all(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        visibility: Visibility,
        scoring: AttentionScores,
    ) -> Tensor:
        if visibility not in self._masks:
            self._masks[visibility] = self.block_mask(visibility)
        mask, cap = self._masks[visibility], scoring.soft_cap
        queries, keys = mask.seq_lengths

        def capped(score: Tensor, *_: Tensor) -> Tensor:
            assert cap
            return cap * torch.tanh(score / cap)

        def fitted(tensor: Tensor, length: int) -> Tensor:
            # Under autocast, rotary embeddings leave queries and keys in float32.
            return pad(tensor.to(value.dtype), (0, 0, 0, length - tensor.shape[2])).contiguous()

        with torch._dynamo.config.patch(recompile_limit=_MOST_KERNELS, specialize_float=True):
            output, aux = _compiled()(
                *(fitted(query, queries), fitted(key, keys), fitted(value, keys)),
                score_mod=capped if cap else None,
                block_mask=mask,
                scale=scoring.scale,
                enable_gqa=True,
                return_aux=AuxRequest(lse=scoring.sinks is not None),
            )
        real = query.shape[2]
        attended: Tensor = output[:, :, :real]
        if scoring.sinks is not None:  # a sink takes its share of the softmax
            kept = torch.sigmoid(aux.lse[:, :, :real] - scoring.sinks[:, None])
            attended = attended * kept[..., None].to(attended.dtype)
        return attended.transpose(1, 2).contiguous()

    def block_mask(self, visibility: Visibility) -> BlockMask:
        """For queries and keys that are padded to whole blocks. Padding sees and shows nothing."""
        # torch compiles another kernel for a single block, and for as many keys as queries.
        queries = max(2 * BLOCK, _whole_blocks(len(self.ids)))
        keys = _whole_blocks(self._trunk.length + queries) + BLOCK
        nodes = _filled(self._nodes[self._trunk.length :], queries, -1)
        ends, depths = _filled(self._tree.ends, keys, 0), _filled(self._tree.depths, keys, 0)
        positions, rule = _filled(self.positions, queries, 0), visibility.mask_function

        def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            is_ancestor = (key <= nodes[query]) & (nodes[query] < ends[key])
            return is_ancestor & rule(row, head, positions[query], depths[key])

        first, columns = nodes.new_zeros(()), torch.arange(keys, device=nodes.device)
        some, full = [], []
        for rows in columns[:queries].split(_QUERIES_AT_ONCE):
            blocks = sees(first, first, rows[:, None], columns).view(
                -1, BLOCK, keys // BLOCK, BLOCK
            )
            some.append(blocks.any(dim=3).any(dim=1))
            full.append(blocks.all(dim=3).all(dim=1))
        is_full = torch.cat(full)
        lists = *_listed(torch.cat(some) & ~is_full), *_listed(is_full)
        return BlockMask.from_kv_blocks(*lists, BLOCK, sees, (queries, keys))


@cache
def _compiled() -> Callable[..., Any]:
    return torch.compile(flex_attention)


def _whole_blocks(length: int) -> int:
    return length + -length % BLOCK


def _filled(values: Tensor, length: int, filler: int) -> Tensor:
    return pad(values, (0, length - len(values)), value=filler)


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """From [query block, key block] to each row's count, and its chosen columns first."""
    flags = chosen.int()[None, None]
    return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()
