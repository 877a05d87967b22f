"""Samples tokens from logits. Each row has its own random number, so batching changes nothing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from driftline.models.samplers.base import Distribution


def draw(
    logits: Tensor, distributions: Sequence[Distribution], uniforms: Sequence[float]
) -> tuple[list[int], list[float]]:
    """A token for each row of `logits`, and its log-probability at temperature 1."""
    logprobs = logits.float().log_softmax(-1)
    points = torch.tensor(uniforms, device=logits.device)
    tokens = torch.empty(len(logits), dtype=torch.long, device=logits.device)
    for distribution in set(distributions):
        rows = [row for row, used in enumerate(distributions) if used == distribution]
        chosen = slice(None) if len(rows) == len(logits) else rows
        tokens[chosen] = _draw_rows(logprobs[chosen], distribution, points[chosen])
    return tokens.tolist(), logprobs.gather(1, tokens[:, None])[:, 0].tolist()


def top_logprobs(logits: Tensor, count: int) -> dict[int, float]:
    """The log-probabilities of one row's likeliest tokens, by id."""
    top = logits.float().log_softmax(-1).topk(min(count, len(logits)))
    return dict(zip(top.indices.tolist(), top.values.tolist(), strict=True))


def _draw_rows(logprobs: Tensor, distribution: Distribution, points: Tensor) -> Tensor:
    if distribution.temperature == 0:
        return logprobs.argmax(-1)
    mass = (logprobs / distribution.temperature).softmax(-1)
    cumulative = _truncate(mass, distribution).cumsum(-1)
    # A point in (0, total] cannot land on a token without mass.
    points = (1 - points).clamp(min=1e-9)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, points)[:, 0].clamp(max=logprobs.shape[1] - 1)


def _truncate(mass: Tensor, distribution: Distribution) -> Tensor:
    """Zeroes the excluded tokens, in vLLM's order: min-p, top-k, top-p."""
    if distribution.min_p:
        mass = mass * (mass >= distribution.min_p * mass.amax(-1, keepdim=True))
    if 0 < distribution.top_k < mass.shape[1]:
        mass = mass * (mass >= mass.topk(distribution.top_k).values[:, -1:])
    if distribution.top_p < 1:
        ordered, order = mass.sort(descending=True)
        before = ordered.cumsum(-1) - ordered
        ordered = ordered * (before < distribution.top_p * mass.sum(-1, keepdim=True))
        mass = mass.scatter(1, order, ordered)
    return mass
