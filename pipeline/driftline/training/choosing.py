"""Chooses a model's forward pass: the fastest that agrees with the model's own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from driftline.core import progress
from driftline.core.errors import one_line
from driftline.models.packing import (
    disagreement,
    packing_obstacle,
    plain_logprobs,
    probe_sequences,
    short_windows,
    special_layers,
)
from driftline.models.recurrence import follow_layouts
from driftline.training.forward import (
    DenseTreeForward,
    FlexTreeForward,
    Forward,
    PaddedForward,
    TreeForward,
    pad,
)
from driftline.training.parallel import ParallelModel


def expected_path(model: Any) -> str:
    """Describes what `choose_forward` is likely to pick and why, without needing weights."""
    if obstacle := packing_obstacle(model):
        return f"padded rows, not a prefix tree, because {obstacle}"
    layers = ", ".join(special_layers(model)) or "full attention"
    return (
        f"a prefix tree, which suits its layers ({layers}), provided that the tree agrees with "
        "plain forward passes at start-up"
    )


def choose_forward(
    model: Any, bf16: bool = False, parallel: ParallelModel | None = None
) -> Forward:
    """A fallback is announced. All ranks must call this together."""
    on_gpu, run = model.device.type == "cuda", (parallel or ParallelModel()).run_unsynced
    if (problem := packing_obstacle(model)) is None:
        follow_layouts(model)
        # In the weights' own precision, where the comparison is strictest.
        if (problem := _mismatch(model, TreeForward(on_gpu), run)) is None:
            if on_gpu and (problem := _mismatch(model, FlexTreeForward(on_gpu), run, bf16)):
                progress.say(f"Training without FlexAttention, which is slower, because {problem}.")
            return FlexTreeForward(on_gpu) if on_gpu and not problem else TreeForward(on_gpu)
        # One shared mask cannot express windows or recurrent state.
        if not special_layers(model) and not _mismatch(model, DenseTreeForward(on_gpu), run):
            progress.say(f"Training with a dense tree mask, which is slower, because {problem}.")
            return DenseTreeForward(on_gpu)
    progress.say(f"Training on padded rows, not a prefix tree, because {problem}.")
    return PaddedForward()


def _mismatch(
    model: Any, forward: TreeForward, run: Callable[[Callable[[], Any]], Any], bf16: bool = False
) -> str | None:
    probes = probe_sequences(model)
    scored = pad([[0] + [1] * (len(ids) - 1) for ids in probes], 0, model.device).bool()
    autocast = partial(torch.autocast, model.device.type, torch.bfloat16, bf16, cache_enabled=False)

    def plain() -> Tensor:
        with torch.no_grad(), autocast():
            values: Tensor = run(lambda: torch.cat([plain_logprobs(model, ids) for ids in probes]))
        return values

    def packed() -> Tensor | Exception:
        try:  # here, so that FSDP's hooks around it still run
            with autocast():
                return forward.logprobs(model, probes, scored)[scored]
        except Exception as error:
            return error

    # A compiled kernel can work forwards and still fail backwards.
    with short_windows(model), torch.set_grad_enabled(isinstance(forward, FlexTreeForward)):
        try:
            if isinstance(values := run(packed), Exception):
                raise values
            if values.requires_grad:
                values.sum().backward()
        except Exception as error:
            return f"the model cannot run that way ({one_line(error)})"
        finally:
            model.zero_grad()
        return disagreement(model, values.detach(), plain, torch.bfloat16 if bf16 else model.dtype)
