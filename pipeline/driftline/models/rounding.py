"""Rounds float32 weights to 16 bits stochastically, so that small updates are not lost.

A weight that began as bfloat16 and moved by less than half a step of that format has its old value
as the nearest one, so plain rounding undoes its training. Stochastic rounding moves it a whole step
with a probability in proportion to its update, and so keeps the update on average.
"""

import copy
import zlib
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from driftline.models.multimodal import tower_parameters

_CHUNK = 2**22


def round_stochastically(weights: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Rounds each value to one of its two neighbours in `dtype`. Exact values are kept."""
    generator = np.random.default_rng(seed)  # unlike torch's, it draws the same on every device
    rounded = torch.empty(weights.numel(), dtype=dtype, device=weights.device)
    chunks = weights.detach().flatten().split(_CHUNK)
    for exact, out in zip(chunks, rounded.split(_CHUNK), strict=True):
        nearest = exact.to(dtype)
        error = exact - nearest
        other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(error.to(dtype)))
        chance = error / (other.float() - nearest)
        draws = torch.from_numpy(generator.random(len(exact), np.float32)).to(exact.device)
        torch.where(draws < chance, other, nearest, out=out)
    return rounded.view(weights.shape)


def rounded_tensors(model: Any, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields (tensor, rounded copy) for each tensor that transformers would hold in `dtype`.

    A weight's name is its seed, so the same model always rounds the same way, and two models that
    are compared share their draws. What is never trained goes to the nearest value.
    """
    with torch.device("meta"):
        pattern = type(model)._from_config(copy.deepcopy(model.config), dtype=dtype)
    dtypes = {name: tensor.dtype for name, tensor in named_tensors(pattern)}
    kept_in_float32 = model._get_dtype_plan(dtype)
    trained = set(model.parameters()) - tower_parameters(model)
    for name, tensor in named_tensors(model):
        if dtypes.get(name) != dtype or any(part in name for part in kept_in_float32):
            continue
        if tensor in trained:
            yield tensor, round_stochastically(tensor, dtype, zlib.crc32(name.encode()))
        else:
            yield tensor, tensor.detach().to(dtype)


def declare_dtype(config: Any, dtype: torch.dtype) -> None:
    """Records `dtype`, for loaders to read, in a config and in each of its sub-configs."""
    config.dtype = dtype
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            declare_dtype(part, dtype)


def named_tensors(model: Any) -> Iterator[tuple[str, Tensor]]:
    return chain(model.named_parameters(), model.named_buffers())
