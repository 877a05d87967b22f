"""Measures how much of a model's gain comes from fewer of its replies being cut off."""

from typing import Any

import numpy as np
import polars as pl

from driftline.derive.metrics import GAINS, paired_gain

_DIGITS = 12
"""The parts are rounded to this many decimals, so that floating-point noise counts as 0."""


def gains_by_cut_offs(evaluations: pl.DataFrame) -> dict[str, Any]:
    """Decomposes each gain, and recomputes it on the tasks where neither model was cut off.

    `evaluations` has a row for each attempt of either model. A figure is None if no task has it.
    """
    without_cut_offs = evaluations.filter(pl.col("cut_off").sum().over("task_id") == 0)
    figures: dict[str, Any] = {}
    for name, column in GAINS.items():
        figures[f"{name}_parts"] = gain_parts(evaluations, column)
        figures[f"{name}_without_cut_offs"] = paired_gain(without_cut_offs, column)
    return figures


def gain_parts(evaluations: pl.DataFrame, column: str) -> dict[str, float] | None:
    """Splits the mean of `paired_gain` in two, by Kitagawa's decomposition.

    Attempts are grouped by how many of their replies were cut off. `cut_offs` is what the trained
    model gains by moving attempts between the groups, and `answers` what it gains within them.
    """
    scored = evaluations.drop_nulls(column).filter(pl.col("model").n_unique().over("task_id") == 2)
    if scored.is_empty():
        return None
    attempts = scored.select(
        "model",
        "cut_off",
        value=pl.col(column).cast(pl.Float64),
        # Every task counts equally, as in the gain, however many of its attempts have a score.
        weight=1 / (pl.len().over("model", "task_id") * pl.col("task_id").n_unique()),
    )
    cut_offs = answers = 0.0
    for group in attempts.partition_by("cut_off"):
        (old_share, old_mean), (new_share, new_mean) = (
            _share_and_mean(group, model) for model in ("reference", "trained")
        )
        cut_offs += (new_share - old_share) * (old_mean + new_mean) / 2
        answers += (new_mean - old_mean) * (old_share + new_share) / 2
    return {"cut_offs": round(cut_offs, _DIGITS), "answers": round(answers, _DIGITS)}


def _share_and_mean(group: pl.DataFrame, model: str) -> tuple[float, float]:
    """A model's share of attempts in the group and their mean (the other's mean if it has none)."""
    own = group.filter(model=model)
    known = group if own.is_empty() else own
    return float(own["weight"].sum()), float(np.average(known["value"], weights=known["weight"]))
