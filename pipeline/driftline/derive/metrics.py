"""Evaluation metrics, and confidence intervals for the difference between two models."""

import math
from collections.abc import Mapping
from statistics import fmean, linear_regression
from typing import Any

import numpy as np
import polars as pl

from driftline.derive.gains import SCORE, SUCCESS
from driftline.derive.reward import normalised_answer

MODELS = ("reference", "trained")
"""The two that an evaluation compares."""
_GAINS = {measure.key: measure.column for measure in (SUCCESS, SCORE)}
"""Maps each gain's name in a manifest to the column that it is computed from."""
_RESAMPLES = 10_000
_BATCH_SIZE = 500
"""Resamples in a batch. It bounds memory when every task has a distinct score."""
_DIGITS = 12
"""A gain's parts are rounded to this many decimals, so that floating-point noise counts as 0."""


def by_attempt(turns: pl.DataFrame) -> pl.DataFrame:
    """Aggregates a row for each turn into a row for each `model`'s trajectory.

    `turns` has `value`, `passes`, `answer`, `tokens`, `cut_off` and `is_call`. The results
    `solved` and `reward` are those of the last turn, and null where its score failed.
    """
    passes, answer = pl.col("passes"), normalised_answer().drop_nulls()
    tries = passes.filter(~pl.col("is_call"))
    return turns.group_by("model", "task_id", "trajectory_id", maintain_order=True).agg(
        solved=passes.last(),
        turns_used=pl.len(),
        reward=pl.col("value").last(),
        solved_at=pl.col("turn").filter(passes).min(),
        was_retried=(tries.len() > 1) & ~tries.first(),
        answers=answer.len(),
        repeats=answer.len() - answer.n_unique(),
        cut_off=pl.col("cut_off").sum(),
        tokens=pl.col("tokens").sum(),
    )


def summarise(evaluations: pl.DataFrame, max_turns: int) -> dict[str, Any]:
    """Each model's metrics, and the paired gains. Failed scores are counted apart."""
    models = {
        model: _metrics(evaluations.filter(pl.col("model") == model), max_turns) for model in MODELS
    }
    return models | {name: paired_gain(evaluations, column) for name, column in _GAINS.items()}


def paired_gain(evaluations: pl.DataFrame, column: str) -> dict[str, float] | None:
    """Trained minus reference, over the tasks on which both have a score."""
    model, value = pl.col("model"), pl.col(column).cast(pl.Float64)
    by_task = evaluations.group_by("task_id", maintain_order=True).agg(
        gain=value.filter(model == "trained").mean() - value.filter(model == "reference").mean()
    )
    return paired_interval(by_task["gain"].drop_nulls().to_numpy())


def paired_interval(gains: np.ndarray) -> dict[str, float] | None:
    """The mean of per-task differences, with a 95% percentile bootstrap interval over tasks."""
    if len(gains) == 0:
        return None
    # Resampling counts of the few distinct values costs the same for any number of tasks.
    values, counts = np.unique(gains, return_counts=True)
    draw, shares = np.random.default_rng(0).multinomial, counts / len(gains)
    batches = range(_RESAMPLES // _BATCH_SIZE)
    sums = [draw(len(gains), shares, _BATCH_SIZE) @ values for _ in batches]
    low, high = np.quantile(np.concatenate(sums) / len(gains), [0.025, 0.975]).tolist()
    return {"mean": float(gains.mean()), "low": low, "high": high, "tasks": len(gains)}


def gains_by_cut_offs(evaluations: pl.DataFrame) -> dict[str, Any]:
    """Decomposes each gain, and recomputes it on the tasks where neither model was cut off.

    `evaluations` has a row for each attempt of either model. A figure is None if no task has it.
    """
    figures: dict[str, Any] = {}
    for name, column in _GAINS.items():
        figures[f"{name}_parts"] = gain_parts(evaluations, column)
        figures[f"{name}_without_cut_offs"] = paired_gain(without_cut_offs(evaluations), column)
    return figures


def without_cut_offs(evaluations: pl.DataFrame) -> pl.DataFrame:
    return evaluations.filter(pl.col("cut_off").sum().over("task_id") == 0)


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
        old_share, old_mean = _share_and_mean(group, "reference")
        new_share, new_mean = _share_and_mean(group, "trained")
        cut_offs += (new_share - old_share) * (old_mean + new_mean) / 2
        answers += (new_mean - old_mean) * (old_share + new_share) / 2
    return {"cut_offs": round(cut_offs, _DIGITS), "answers": round(answers, _DIGITS)}


def _share_and_mean(group: pl.DataFrame, model: str) -> tuple[float, float]:
    """A model's share of attempts in the group and their mean (the other's mean if it has none)."""
    own = group.filter(model=model)
    known = group if own.is_empty() else own
    return float(own["weight"].sum()), float(np.average(known["value"], weights=known["weight"]))


def _metrics(rows: pl.DataFrame, max_turns: int) -> dict[str, Any]:
    scored = rows.drop_nulls("solved")

    def ratio(part: str, whole: str) -> float | None:
        return float(rows[part].sum()) / float(total) if (total := rows[whole].sum()) else None

    return {
        "solved_by_turn": solved_by_turn(scored, max_turns),
        "score": scored["reward"].mean(),
        "recovery": scored.filter("was_retried")["solved"].mean(),
        "repeated": ratio("repeats", "answers"),
        "cut_off": ratio("cut_off", "turns_used"),
        "tokens": rows["tokens"].mean(),
        "unscored": rows.height - scored.height,
    } | ({"pass_at": found} if len(found := pass_at(scored)) > 1 else {})


def solved_by_turn(rows: pl.DataFrame, max_turns: int) -> list[float]:
    solved, at = pl.col("solved"), pl.col("solved_at")
    return [rows.select((solved & (at <= turn)).mean()).item() for turn in range(1, max_turns + 1)]


def tool_use(turns: pl.LazyFrame) -> dict[str, float | None]:
    """The share of one model's attempts that call a tool, and of its calling turns that fail."""
    status = pl.col("tool_status")
    callers = pl.col("trajectory_id").filter(status.is_not_null())
    figures = turns.select(
        tool_use=callers.n_unique() / pl.col("trajectory_id").n_unique(),
        failed_calls=status.drop_nulls().is_in(["error", "timeout"]).mean(),
    )
    return figures.collect().row(0, named=True)


def revisions(steps: pl.LazyFrame, counts: Mapping[str, int]) -> dict[str, float | None]:
    """How drafts fare against a list of requirements, from one model's `steps` and counts.

    Forgetting is the share of met requirements that the next draft loses. Drift is the share that
    the last draft meets, less the first's.
    """
    kept, lost = (counts.get(f"requirements_{name}", 0) for name in ("to_keep", "forgotten"))
    whole = steps.filter(pl.col("failure").is_null().all().over("trajectory_id"))
    later = whole.group_by("trajectory_id").agg(pl.col("reward").filter(pl.col("turn") > 1).sum())
    drift = later.select(pl.col("reward").mean()).collect().item()
    return {"forgetting": lost / kept if kept else None, "drift": drift}


def pass_at(scored: pl.DataFrame) -> dict[str, float]:
    """Unbiased pass@k, 1 - C(n - c, k) / C(n, k), over the tasks with at least k attempts.

    k takes the powers of two, and the most attempts that a task has.
    """
    tasks = scored.group_by("task_id").agg(pl.len(), pl.col("solved").sum()).drop("task_id").rows()
    most = max((n for n, _ in tasks), default=0)
    sizes = sorted({*(2**power for power in range(most.bit_length())), most} - {0})
    return {
        str(k): fmean(1 - math.comb(n - c, k) / math.comb(n, k) for n, c in tasks if n >= k)
        for k in sizes
    }


def by_budget(evaluations: pl.DataFrame) -> dict[str, Any]:
    """MINT's figures for one model: success by `budget`, its slope, and what `feedback` adds."""
    rates = evaluations.group_by("feedback", "budget").agg(pl.col("solved").mean())
    rows = rates.drop_nulls().sort("budget").rows()
    usual, bare = ({k: rate for told, k, rate in rows if told == side} for side in (True, False))
    both = usual.keys() & bare.keys()
    return {
        "solved": {str(budget): rate for budget, rate in usual.items()},
        "without_feedback": {str(budget): rate for budget, rate in bare.items()},
        "slope": linear_regression([*usual], [*usual.values()]).slope if len(usual) > 1 else None,
        "feedback_gain": usual[max(both)] - bare[max(both)] if both else None,
    }
