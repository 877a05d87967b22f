"""The reference's log-probabilities, turn by turn, through the trainers' own forward pass."""

from collections.abc import Sequence

import torch

from driftline.core.errors import DriftlineError
from driftline.training.examples import TokenRow
from driftline.training.model import RowModel, explaining_shortages


@explaining_shortages()
@torch.no_grad()
def turn_logprobs(reference: RowModel, rows: Sequence[TokenRow]) -> list[list[float]]:
    values: list[list[float]] = [[] for _ in rows]
    for batch, _ in reference.split([[row] for row in rows]):
        turns = reference.turns([rows[i] for i in batch])
        if not turns.policy.isfinite().all():
            raise DriftlineError(
                "The policy's log-probabilities are not finite. Check its weights, or set "
                "train.precision=float32."
            )
        for i, sums, tokens in zip(batch, turns.policy, turns.tokens, strict=True):
            values[i] = sums[tokens > 0].tolist()
    return values
