"""Tries a method's loss on made-up examples, so that a mistake shows before anything is sampled."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from driftline.core.errors import BadInputError, one_line
from driftline.methods.base import Method
from driftline.training.batches import batch_of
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
    """Raises BadInputError unless each example gets one finite value, whatever is beside it."""
    examples = [_example(method, number) for number in range(len(_TURNS))]
    together = _losses(method, examples)
    if not (together.requires_grad and together.isfinite().all()):
        raise _refusal(method, "is not finite, or has no gradient, on ordinary examples")
    if not together.allclose(torch.cat([_losses(method, [one]) for one in examples]), atol=1e-6):
        raise _refusal(
            method,
            "changes with the other examples in its batch, so it would depend on how a step is "
            "split. Use no mean or sum across rows, and leave out padding with `batch.mask`",
        )


def _example(method: Method, number: int) -> Example:
    rows = []
    for side in range(len(method.dataset.sides)):
        turn = _TURNS[number - side]
        count = len(turn) - turn.count(0) if method.needs_reference == "tokens" else max(turn)
        ids = [number + side + place for place in range(len(turn))]
        rows.append(TokenRow(ids=[ids], turn=[turn], reference=[-1.0] * count))
    names = [*method.dataset.columns, *["baseline"] * method.has_step_baseline]
    return cast(Example, {"rows": rows} | {name: _VALUES[name][number] for name in names})


def _losses(method: Method, examples: list[Example]) -> Tensor:
    rows, cpu = rows_of(examples), torch.device("cpu")
    logprobs = (-0.1 - 0.2 * pad([row["ids"][0] for row in rows], 0, cpu)).requires_grad_()
    turn = pad([row["turn"][0] for row in rows], -1, cpu)
    try:
        losses = method.loss(batch_of(logprobs, turn, examples, method.needs_reference))
    except BadInputError:
        raise
    except Exception as error:
        raise _refusal(method, f"fails on ordinary examples ({one_line(error)})") from error
    if getattr(losses, "shape", None) != (len(examples),):
        raise _refusal(method, "must be a tensor with one value for each example. Take no mean")
    return losses


def _refusal(method: Method, problem: str) -> BadInputError:
    return BadInputError(f"train.method: the loss of {method.name} {problem}.")
