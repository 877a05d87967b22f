"""Measures how well two scorers agree, and whether either is biased by length or position."""

import math

import polars as pl


def agreement(rows: pl.DataFrame) -> dict[str, float | None]:
    """Accuracy, Cohen's kappa and rank correlations between two scorers.

    `rows` has each trajectory's `task_id` and `length`, the scores `first` and `second`, and the
    flags `first_passes` and `second_passes`.
    """
    first, second = pl.col("first_passes"), pl.col("second_passes")
    observed = (first == second).mean()
    chance = first.mean() * second.mean() + (~first).mean() * (~second).mean()
    figures = rows.select(
        accuracy=observed,
        kappa=(observed - chance) / (1 - chance),
        only_first_passes=(first & ~second).sum(),
        only_second_passes=(second & ~first).sum(),
        correlation=_spearman("first", "second"),
        first_length_correlation=_spearman("first", "length"),
        second_length_correlation=_spearman("second", "length"),
    ).row(0, named=True)
    return {name: _defined(value) for name, value in (figures | _ranking(rows)).items()}


def position_bias(comparisons: pl.DataFrame) -> dict[str, float | None]:
    """Measures a pairwise judge's position bias. An unbiased judge picks the first side 50%."""
    answered = comparisons.drop_nulls(["forward", "backward"])
    picks = pl.concat([answered["forward"], answered["backward"]])
    mirrored = pl.col("backward").replace({"A": "B", "B": "A"})
    return {
        "comparisons": answered.height,
        "orders_agree": answered.select((pl.col("forward") == mirrored).mean()).item(),
        "picks_first": _defined((picks.filter(picks != "tie") == "A").mean()),
    }


def _ranking(rows: pl.DataFrame) -> dict[str, float | None]:
    """The share of same-task pairs, ranked by the second scorer, that the first ranks alike."""
    values = rows.select("task_id", "first", "second")
    pairs = values.join(values, on="task_id").filter(pl.col("second") > pl.col("second_right"))
    alike = ((pl.col("first") - pl.col("first_right")).sign() + 1) / 2  # a tie counts half
    figures = pairs.select(ordered_couples=pl.len(), ranking_accuracy=alike.mean())
    return figures.row(0, named=True)


def _spearman(first: str, second: str) -> pl.Expr:
    return pl.corr(pl.col(first).rank(), pl.col(second).rank())


def _defined(value: object) -> float | None:
    """None in place of NaN: correlation and kappa are undefined for constant scores."""
    return value if isinstance(value, int | float) and math.isfinite(value) else None
