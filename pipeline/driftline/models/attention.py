"""Attention for packed rows: a layer's masking rule, and its way of computing the scores."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers.masking_utils import causal_mask_function


@dataclass(frozen=True, eq=False)
class Visibility:
    """A layer's masking rule over positions: causal, a sliding window, chunks, and so on.

    A packed pass gives this to the layer in place of a mask, since the rule is about positions in
    a sequence and not about places in the row.
    """

    mask_function: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

    def __call__(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        first = query_positions.new_zeros(())  # of the batch, and of the heads
        return self.mask_function(first, first, query_positions, key_positions)

    def __getitem__(self, index: tuple[slice, ...]) -> "Visibility":
        """Gemma 4 slices its masks, even where it keeps all of them."""
        if any(part not in (slice(None), slice(0, None)) for part in index):
            raise NotImplementedError("attention on a part of the mask")
        return self


CAUSAL = Visibility(causal_mask_function)


@dataclass(frozen=True)
class AttentionScores:
    """How a layer turns queries and keys into attention weights."""

    scale: float
    soft_cap: float | None = None
    sinks: Tensor | None = None
    """[head]: a logit that takes its share of the softmax and adds nothing to the output."""

    @classmethod
    def of(cls, query: Tensor, options: Mapping[str, Any]) -> "AttentionScores":
        """Reads the settings from what a layer passes to transformers' attention functions."""
        for name in ("position_bias", "indices", "block_indices"):
            if options.get(name) is not None:
                raise NotImplementedError(f"attention with {name}")
        scale = options.get("scaling") or query.shape[3] ** -0.5
        return cls(scale, options.get("softcap"), options.get("s_aux", options.get("sinks")))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        """Attends over [batch, head, token, dim]. All heads share the `additive` mask."""
        rows, heads, tokens, _ = query.shape
        is_plain = self.soft_cap is None and self.sinks is None
        if is_plain and tokens > 1:
            return scaled_dot_product_attention(
                query, key, value, mask, scale=self.scale, enable_gqa=True
            )
        # Query heads that share a key head are folded into the token axis, so no key is copied.
        grouped = query.reshape(rows, key.shape[1], -1, query.shape[3])
        if is_plain:
            output = scaled_dot_product_attention(grouped, key, value, mask, scale=self.scale)
        else:
            weights = self._weights((grouped @ key.mT).view(rows, heads, tokens, -1), mask)
            output = weights.to(value.dtype).reshape(*grouped.shape[:3], -1) @ value
        return output.reshape(rows, heads, tokens, -1)

    def _weights(self, products: Tensor, mask: Tensor) -> Tensor:
        scores = products.float() * self.scale
        if self.soft_cap is not None:
            scores = self.soft_cap * torch.tanh(scores / self.soft_cap)
        scores = scores + mask
        if self.sinks is None:
            return scores.softmax(-1)
        sinks = self.sinks.float().view(-1, 1, 1).expand(*scores.shape[:3], 1)
        return torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts a boolean mask into one that is added to the attention scores."""
    mask = torch.zeros(visible.shape, dtype=dtype, device=visible.device)
    return mask.masked_fill_(~visible, torch.finfo(dtype).min)
