"""Tests and intervals that hold where a plain 95% interval would not: many looks, and few seeds."""

from collections.abc import Mapping

import numpy as np
import polars as pl

CYCLES = 30
"""An error budget holds over any run of so many decisions."""
_FLIPS, _BATCH_SIZE = 200_000, 2_000
_MANY_SIZES = 200
"""With more distinct gains, their sum is as good as normal."""
_TIE = 1e-9


def at_their_worst(evaluations: pl.DataFrame, passing: float) -> pl.DataFrame:
    """Fills in null scores against the trained model: its own fail, and the reference's pass."""
    reward, is_reference = pl.col("reward"), pl.col("model") == "reference"
    best = reward.max().fill_null(passing).clip(lower_bound=passing)
    worst = reward.min().fill_null(0).clip(upper_bound=0)
    return evaluations.with_columns(
        solved=pl.col("solved").fill_null(is_reference),
        reward=reward.fill_null(pl.when(is_reference).then(best).otherwise(worst)),
    )


def by_task(evaluations: pl.DataFrame, model: str, column: str) -> np.ndarray:
    """A model's mean on each task, in the order of the tasks' ids."""
    means = evaluations.filter(model=model).group_by("task_id").agg(pl.col(column).mean())
    return means.sort("task_id")[column].to_numpy()


def p_value(gains: np.ndarray) -> float:
    """The chance of so large a sum of per-task gains, if each could as well have been a loss.

    This is the sign-flip test, which unlike the bootstrap keeps its level far out in the tail.
    """
    from scipy.stats import binom, norm

    sizes, counts = np.unique(np.abs(gains[np.abs(gains) > _TIE]).round(9), return_counts=True)
    if len(sizes) < 2:  # the sign test, which is exact
        return float(binom.sf(np.sum(gains > _TIE) - 1, counts.sum(), 0.5))
    z = gains.sum() / np.sqrt(np.square(gains).sum())
    if len(sizes) > _MANY_SIZES:
        return float(norm.sf(z))
    if z > 0 and (bound := float(np.exp(-(z**2) / 2))) < 1 / _FLIPS:  # Hoeffding's
        return bound
    draw, least = np.random.default_rng(0).binomial, gains.sum() - _TIE * len(gains)
    hits = flips = 0
    while flips < _FLIPS and hits < _BATCH_SIZE // 4:  # by then the chance is known to within 10%
        sums = (2 * draw(counts, 0.5, (_BATCH_SIZE, len(sizes))) - counts) @ sizes
        hits, flips = hits + int(np.sum(sums >= least)), flips + _BATCH_SIZE
    return (hits + 1) / (flips + 1)


def share_of_budget(decision: int) -> float:
    """The share of an error budget that the n-th decision may spend.

    The shares fall as 1/n and then stay level, so no `CYCLES` in a row add up to more than 1.
    """
    return 1 / min(decision, CYCLES) / sum(1 / n for n in range(1, CYCLES + 1))


def interval_over_seeds(values: np.ndarray) -> Mapping[str, float]:
    """The mean of a matrix of seeds by tasks, with a 95% interval that takes both as drawn.

    A two-way analysis of variance gives each source's part, and each gets its own t quantile, as
    in Banerjee's interval. With one seed, or one task, only the other source is covered.
    """
    from scipy.stats import t

    (seeds, tasks), mean = values.shape, float(values.mean())
    by_seed, by_tasks = values.mean(axis=1), values.mean(axis=0)
    parts = []
    if tasks > 1:
        parts.append(t.ppf(0.975, tasks - 1) ** 2 * by_tasks.var(ddof=1) / tasks)
    if seeds > 1:
        rest = values - by_seed[:, None] - by_tasks + mean
        counted = (rest**2).sum() / max(1, (seeds - 1) * (tasks - 1)) / tasks  # in the tasks' part
        parts.append(t.ppf(0.975, seeds - 1) ** 2 * max(0, by_seed.var(ddof=1) - counted) / seeds)
    half = float(np.sqrt(sum(parts)))
    return {"mean": mean, "low": mean - half, "high": mean + half}
