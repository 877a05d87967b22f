"""Chooses the fastest forward pass that gives a model's own log-probabilities."""

from typing import Any

import torch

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

_SLOWER = {"tree": "without FlexAttention", "dense_tree": "with a dense tree mask"}


def expected_path(model: Any) -> str:
    """Describes what `choose_forward` is likely to pick and why, without needing weights."""
    if obstacle := packing_obstacle(model):
        return f"padded rows, not a prefix tree, because {obstacle}"
    layers = ", ".join(special_layers(model)) or "full attention"
    return (
        f"a prefix tree, which suits its layers ({layers}), provided that the tree agrees with "
        "plain forward passes at start-up"
    )


def choose_forward(model: Any) -> Forward:
    """The first candidate that matches the model's own forward pass. A fallback is announced."""
    if (problem := packing_obstacle(model)) is None:
        follow_layouts(model)
        for forward in _candidates(model):
            if (mismatch := _mismatch(model, forward)) is None:
                if problem:
                    slower = _SLOWER[forward.name]
                    progress.say(f"Training {slower}, which is slower, because {problem}.")
                return forward
            problem = problem or mismatch
    progress.say(f"Training on padded rows, not a prefix tree, because {problem}.")
    return PaddedForward()


def _candidates(model: Any) -> list[TreeForward]:
    on_gpu = model.device.type == "cuda"
    candidates: list[TreeForward] = [FlexTreeForward(8192)] if on_gpu else []
    candidates.append(TreeForward(8192 if on_gpu else 2048))
    if not special_layers(model):  # one shared mask cannot express windows or recurrent state
        candidates.append(DenseTreeForward(4096 if on_gpu else 1024))
    return candidates


def _mismatch(model: Any, forward: TreeForward) -> str | None:
    probes, is_compiled = probe_sequences(model), isinstance(forward, FlexTreeForward)
    scored = pad([[0] + [1] * (len(ids) - 1) for ids in probes], 0, model.device).bool()
    with short_windows(model):
        plain = torch.cat([plain_logprobs(model, ids) for ids in probes])
        try:
            with torch.set_grad_enabled(is_compiled):
                packed = forward.logprobs(model, probes, scored)[scored]
            if is_compiled:  # such a kernel can work forwards and still fail backwards
                torch.autograd.grad(packed.sum(), model.get_input_embeddings().weight)
        except Exception as error:
            return f"the model cannot run that way ({one_line(error)})"
    return disagreement(model, packed.detach(), plain)
