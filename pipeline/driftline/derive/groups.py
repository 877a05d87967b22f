"""The `group` section of a recipe, and which trajectories stay in their task's group."""

from typing import Literal

import polars as pl

from driftline.core.spec import Spec
from driftline.derive.outcomes import first_reason, is_solved
from driftline.derive.pairs import ROUNDING


class GroupSpec(Spec):
    reward: Literal["score", "return", "success"] = "score"
    drop_uniform: bool = False


def grouped(rows: pl.DataFrame, spec: GroupSpec, passing: float) -> pl.DataFrame:
    """To `outcomes` with a `reward`, adds `solved`, `is_uniform` and a `reason` for leaving out."""
    score, reward = pl.col("score"), pl.col("reward")
    solved = pl.when(score.is_not_null()).then(is_solved(passing))
    value = solved.cast(pl.Float64) if spec.reward == "success" else reward
    is_uniform = (reward.max() - reward.min()).over("task_id") < ROUNDING
    reason = first_reason(
        failed_score=reward.is_null(), uniform_group=pl.col("is_uniform") & spec.drop_uniform
    )
    return (
        rows.with_columns(solved=solved, reward=pl.when(score.is_not_null()).then(value))
        .with_columns(is_uniform=is_uniform)
        .with_columns(reason=reason)
    )
