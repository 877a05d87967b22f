"""What an evaluation reports, and how sure the difference between two models is."""

from typing import Any

import numpy as np
import polars as pl

from driftline.derive.drift import normalised_answer

_RESAMPLES = 10_000


def by_attempt(turns: pl.DataFrame) -> pl.DataFrame:
    """A row per trajectory, from one per turn with its score, `tokens`, `cut_off` and `is_call`.

    `solved` and `reward` are those of the last turn, and null where its score failed.
    """
    value, answer = pl.col("value"), normalised_answer().drop_nulls()
    tries = value.filter(~pl.col("is_call"))
    return turns.group_by("task_id", "trajectory_id", maintain_order=True).agg(
        solved=value.last() >= 1,
        turns_used=pl.len(),
        reward=value.last(),
        solved_at=pl.col("turn").filter(value >= 1).min(),
        was_retried=(tries.len() > 1) & (tries.first() < 1),
        answers=answer.len(),
        repeats=answer.len() - answer.n_unique(),
        cut_off=pl.col("cut_off").sum(),
        tokens=pl.col("tokens").sum(),
    )


def summarise(evaluations: pl.DataFrame, max_turns: int) -> dict[str, Any]:
    """Each model's metrics, and the paired gain in success. Failed scores are counted apart."""
    models = {
        model: _metrics(evaluations.filter(pl.col("model") == model), max_turns)
        for model in ("reference", "trained")
    }
    solved, model = pl.col("solved").cast(pl.Float64), pl.col("model")
    by_task = evaluations.group_by("task_id", maintain_order=True).agg(
        gain=solved.filter(model == "trained").mean() - solved.filter(model == "reference").mean()
    )
    return models | {"gain": paired_interval(by_task["gain"].drop_nulls().to_numpy())}


def paired_interval(gains: np.ndarray) -> dict[str, float] | None:
    """The mean of per-task differences, with a 95% percentile bootstrap interval over tasks."""
    if len(gains) == 0:
        return None
    # Resampling counts of the few distinct values costs the same for any number of tasks.
    values, counts = np.unique(gains, return_counts=True)
    resampled = np.random.default_rng(0).multinomial(len(gains), counts / len(gains), _RESAMPLES)
    low, high = np.quantile(resampled @ values / len(gains), [0.025, 0.975])
    return {
        "mean": float(gains.mean()),
        "low": float(low),
        "high": float(high),
        "tasks": len(gains),
    }


def _metrics(rows: pl.DataFrame, max_turns: int) -> dict[str, Any]:
    scored = rows.drop_nulls("solved")

    def solved_by(turn: int) -> pl.Expr:
        return pl.col("solved") & (pl.col("solved_at") <= turn)

    def ratio(part: str, whole: str) -> float | None:
        return float(rows[part].sum()) / float(total) if (total := rows[whole].sum()) else None

    turns = range(1, max_turns + 1)
    return {
        "solved_by_turn": [scored.select(solved_by(turn).mean()).item() for turn in turns],
        "recovery": scored.filter("was_retried")["solved"].mean(),
        "repeated": ratio("repeats", "answers"),
        "cut_off": ratio("cut_off", "turns_used"),
        "tokens": rows["tokens"].mean(),
        "unscored": rows.height - scored.height,
    }
