"""Tries a method's loss on made-up examples, so that a mistake shows before anything is sampled."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from driftline.core.errors import BadInputError, one_line
from driftline.methods.base import Method
from driftline.training.batches import PairBatch, batch_of
from driftline.training.examples import Example, TokenRow, rows_of
from driftline.training.forward import pad

_TURNS = ([0, 1, 1, 0, 2, 2, 2], [0, 1], [0, 0, 1, 1, 1, 1])
"""Of unequal lengths, so that a loss which counts padding changes with its neighbours."""
_VALUES: dict[str, Sequence[Any]] = {
    "weight": (0.5, 2.0, 1.0),
    "margin": (1.0, 0.5, 2.0),
    "desirable": (True, False, True),
    "reward": (1.0, 0.0, 1.0),
    "baseline": (0.25, 0.5, 0.75),
}


def check_loss(method: Method) -> None:
    """Raises BadInputError unless each example's loss and gradient are finite, and its own."""
    examples = [_example(method, number) for number in range(len(_TURNS))]
    try:
        float(method.share(1.0, 2) + method.reweigh(1.0, 0.5) + method.group_baseline([1.0, 0.0]))
        if method.has_step_baseline:
            float(method.step_baseline(torch.tensor([0.5, -0.25], dtype=torch.float64)))
        losses, gradient = _try_loss(method, examples)
        alone = zip(*(_try_loss(method, [one]) for one in examples), strict=True)
    except BadInputError:
        raise
    except Exception as error:
        raise _refusal(
            method, f"or a hook fails on made-up examples ({one_line(error)})"
        ) from error
    if not (losses.isfinite().all() and gradient.isfinite().all() and gradient.any()):
        raise _refusal(method, "or its gradient is not finite, or it has no gradient")
    for together, apart in zip((losses, gradient), alone, strict=True):
        if not together.allclose(torch.cat(apart), atol=1e-6):
            raise _refusal(
                method,
                "changes with the other examples in its batch, so it would depend on how a step is "
                "split. Use no mean or sum across rows, and leave out padding with `batch.mask`",
            )


def _example(method: Method, number: int) -> Example:
    rows = []
    for side in range(len(method.dataset.sides)):
        turn = _TURNS[number - side]
        # Every other token has the log-probability -1, so the second row starts at its reference.
        count = len(turn) - turn.count(0) if method.needs_reference == "tokens" else max(turn)
        ids = [1 if place % 2 else 2 + number for place in range(len(turn))]
        rows.append(TokenRow(ids=[ids], turn=[turn], reference=[-1.0] * count))
    names = [*method.dataset.columns, *["baseline"] * method.has_step_baseline]
    return cast(Example, {"rows": rows} | {name: _VALUES[name][number] for name in names})


def _try_loss(method: Method, examples: list[Example]) -> tuple[Tensor, Tensor]:
    """The examples' losses, and the gradient at each trained token. An id is a -log-probability."""
    rows, cpu = rows_of(examples), torch.device("cpu")
    logprobs = -pad([row["ids"][0] for row in rows], 0, cpu).double().requires_grad_()
    turn = pad([row["turn"][0] for row in rows], -1, cpu)
    batch = batch_of(logprobs, turn, examples, method.needs_reference)
    method.implicit_reward(batch.chosen if isinstance(batch, PairBatch) else batch)
    losses = method.loss(batch)
    if getattr(losses, "shape", None) != (len(examples),):
        raise _refusal(method, "must be a tensor with one value for each example. Take no mean")
    [gradient] = torch.autograd.grad(losses.sum() + 0 * logprobs.sum(), logprobs)
    return losses, gradient[turn > 0]


def _refusal(method: Method, problem: str) -> BadInputError:
    return BadInputError(f"train.method: the loss of {method.name} {problem}.")
