"""The reference's log-probabilities, through the trainers' own forward pass."""

from collections.abc import Sequence

import torch

from driftline.core.errors import DriftlineError
from driftline.training.examples import TokenRow
from driftline.training.model import RowModel, explaining_shortages


@explaining_shortages()
@torch.no_grad()
def reference_logprobs(
    reference: RowModel, rows: Sequence[TokenRow], *, by_token: bool = False
) -> list[list[float]]:
    """For each row, the log-probability of each trained turn, or of each trained token."""
    values: list[list[float]] = [[] for _ in rows]
    for numbers, _ in reference.split([[row] for row in rows]):
        batch = reference.batch([rows[i] for i in numbers])
        if not batch.token_logprobs.isfinite().all():
            raise DriftlineError(
                "The policy's log-probabilities are not finite. Check its weights, or set "
                "train.precision=float32."
            )
        logprobs = batch.token_logprobs if by_token else batch.turn_logprobs
        exists = batch.mask if by_token else batch.turn_tokens > 0
        for i, own, kept in zip(numbers, logprobs, exists, strict=True):
            values[i] = own[kept].tolist()
    return values
