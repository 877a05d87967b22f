"""`driftline agree`: compares two scorers, so that a judge can be checked before it is trusted."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import polars as pl

from driftline.core.errors import BadInputError, require_known
from driftline.core.tables import aligned, percent
from driftline.derive.agreement import agreement, position_bias
from driftline.recipe.sections import Recipe
from driftline.store.artifacts import Artifact
from driftline.store.rows import has_table, scan, whole_scores

GIVEN = "given"
"""Names the logs' own rewards and labels, unless a scorer has that name."""


@dataclass(frozen=True)
class Agreement:
    first: str
    second: str | None
    compared: int
    left_out: int
    """Trajectories that were cut off, or that either scorer has no value for."""
    figures: dict[str, float | None]
    position: dict[str, dict[str, float | None]]
    """The position bias of each of the two scorers that is a pairwise judge."""

    def __str__(self) -> str:
        names = f"{self.first} against {self.second}" if self.second else self.first
        title = f"{names}: {self.compared:,} trajectories, {self.left_out:,} left out"
        return f"{title}\n{aligned(list(self._lines()))}"

    def _lines(self) -> Iterator[tuple[str, str]]:
        def number(name: str) -> str:
            return "-" if self.figures[name] is None else f"{self.figures[name]:.3f}"

        figures = self.figures
        if self.second:
            yield "accuracy", f"{figures['accuracy']:.2%}"
            yield "Cohen's kappa", number("kappa")
            yield f"only {self.first} passes", f"{figures['only_first_passes']:,}"
            yield f"only {self.second} passes", f"{figures['only_second_passes']:,}"
            yield "rank correlation", number("correlation")
            couples = f"same order, of {figures['ordered_couples']:,} couples within a task"
            yield couples, percent(figures["ranking_accuracy"])
        for side, name in (("first", self.first), ("second", self.second))[: 1 + bool(self.second)]:
            yield f"{name}: rank correlation with length", number(f"{side}_length_correlation")
        for name, bias in self.position.items():
            total = bias["comparisons"]
            yield f"{name}: both orders agree, of {total:,}", percent(bias["orders_agree"])
            yield f"{name}: picks the first shown", percent(bias["picks_first"])


def measure(
    recipe: Recipe, artifacts: Mapping[str, Artifact], first: str, second: str | None
) -> Agreement:
    """Compares two scorers. `second` defaults to the logs' own labels, if there are any."""
    has_given = _has_given_rewards(artifacts)
    second = second or (GIVEN if has_given else None)
    known = [*recipe.scorers, *([GIVEN] if has_given else [])]
    scored = {
        a.manifest.spec["name"]
        for a in artifacts.values()
        if a.manifest.stage in ("score", "filter") and a.has("scores")
    }
    for name in filter(None, (first, second)):
        require_known("scorer", name, known)
        if name in recipe.scorers and name not in scored:
            raise BadInputError(f"{name} has no scores yet. Run `driftline run --until score`.")

    def values(name: str, side: str) -> pl.LazyFrame:
        if name in recipe.scorers:
            rows = whole_scores(artifacts).filter(pl.col("status") != "truncated", scorer=name)
            passing = recipe.scorers[name].passing
        else:
            rows, passing = scan("logs", artifacts).rename({"reward": "value"}), 1.0
        value = pl.col("value")
        passes = (value >= passing).alias(f"{side}_passes")
        return rows.select("trajectory_id", value.alias(side), passes)

    length = pl.col("text").str.len_chars().sum()
    lengths = scan("turns", artifacts).group_by("trajectory_id").agg(length=length)
    trajectories = scan("trajectories", artifacts).select("trajectory_id", "task_id").collect()
    rows = trajectories.lazy()
    for part in (lengths, values(first, "first"), values(second or first, "second")):
        rows = rows.join(part, on="trajectory_id")
    both = rows.drop_nulls().collect()
    if both.is_empty():
        raise BadInputError(
            "No trajectory has both values. The `status` column of `scores` says why."
        )
    figures = agreement(both)
    if not second:
        figures = {"first_length_correlation": figures["first_length_correlation"]}
    position = {
        name: position_bias(scan("comparisons", artifacts).filter(scorer=name).collect())
        for name in filter(None, (first, second))
        if name in recipe.scorers and recipe.scorers[name].compares
    }
    left_out = trajectories.height - both.height
    return Agreement(first, second, both.height, left_out, figures, position)


def _has_given_rewards(artifacts: Mapping[str, Artifact]) -> bool:
    """By the rows, since a filter's copy of the logs has none of the import's counts."""
    given = pl.col("reward").is_not_null().any()
    return has_table("logs", artifacts) and scan("logs", artifacts).select(given).collect().item()
