"""The importance weights of DRIFT (arXiv 2605.31455)."""

import math
from typing import Literal

import polars as pl
from pydantic import Field, field_validator

from driftline.core.spec import Spec

BETA_RANGE = (1e-3, 1e3)


class WeighSpec(Spec):
    scorer: str | None = None
    beta: float | Literal["auto"] = 0.1
    target_ess: float = Field(default=0.5, gt=0, lt=1)
    drop_unsolved: bool = False

    @field_validator("beta", mode="before")
    @classmethod
    def _positive_or_auto(cls, beta: object) -> object:
        if beta != "auto" and not (isinstance(beta, int | float) and 0 < beta < math.inf):
            raise ValueError(f"expected a number above 0 or `auto`, not {beta!r}")
        return beta


def with_weights(trajectories: pl.DataFrame, beta: float) -> pl.DataFrame:
    """Adds `weight`: exp(R / beta), over its mean among the rollouts of the same `task_id`."""
    total_return = pl.col("total_return")
    tilt = ((total_return - total_return.max().over("task_id")) / beta).exp()
    normalised = pl.col("weight") / pl.col("weight").mean().over("task_id")
    return trajectories.with_columns(weight=tilt).with_columns(normalised)


def effective_share(weighted: pl.DataFrame) -> float:
    """The effective sample size, (sum w)^2 / sum w^2, as a share of the rows."""
    weight = pl.col("weight")
    return float(weighted.select(weight.mean() ** 2 / (weight**2).mean()).item() or 0.0)


def tilted(trajectories: pl.DataFrame, beta: float) -> dict[str, float]:
    """Estimates the success rate and KL of the reweighted policy, from the reference's rollouts.

    Each task counts once. `kl` is from the reference, in nats, and cannot exceed the logarithm
    of a task's number of rollouts.
    """
    weight, weighted = pl.col("weight"), with_weights(trajectories, beta)
    by_task = weighted.group_by("task_id").agg(
        success=(weight * pl.col("solved")).mean(),
        kl=pl.when(weight > 0).then(weight * weight.log()).otherwise(0.0).mean(),
    )
    return by_task.drop("task_id").mean().row(0, named=True)


def beta_for(trajectories: pl.DataFrame, target_share: float) -> float:
    """The smallest beta in `BETA_RANGE` whose `effective_share` reaches the target."""
    low, high = BETA_RANGE
    if effective_share(with_weights(trajectories, low)) >= target_share:
        return low
    while high / low > 1 + 1e-6:
        middle = math.sqrt(low * high)
        if effective_share(with_weights(trajectories, middle)) >= target_share:
            high = middle
        else:
            low = middle
    return high
