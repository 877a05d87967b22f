"""Builds preference pairs from the rows of `outcomes`, with a `reward` column added."""

from typing import Annotated, Literal

import polars as pl
from pydantic import Field

from driftline.core.spec import IF_SET, Spec
from driftline.derive.outcomes import first_reason
from driftline.derive.pair_search import first_pairs, on_grid, search, widest_candidates

PairRule = Literal[
    "random",
    "best_worst",
    "expert",
    "judge",
    "given",
    "branches",
    "siblings",
    "halves",
    "by_objective",
    "pareto",
]


class PairSpec(Spec):
    rule: PairRule = "random"
    per_task: int = Field(default=1, ge=1)
    rank_by: Literal["score", "return"] = "score"
    threshold: float = 1.0
    margin: float = Field(default=0.0, ge=0)
    max_length_gap: int | None = Field(default=None, ge=0)
    max_length: int | None = Field(default=None, ge=2)
    capped_losers: bool = False
    labels: Literal["pairs", "threshold", "given", "credit"] = "pairs"
    objectives: Annotated[tuple[str, ...], IF_SET] = ()

    @property
    def reads_advantages(self) -> bool:
        return self.rule in ("siblings", "halves")

    @property
    def reads_objectives(self) -> bool:
        return self.rule in ("by_objective", "pareto")


_ROWS_AT_ONCE = 2**17
ROUNDING = 1e-9
"""Returns are sums of powers, so rewards that differ by less than this are equal."""


def screen(rows: pl.DataFrame, spec: PairSpec) -> pl.DataFrame:
    """Adds `is_winner`, `may_be_chosen`, and a drop `reason` for rows that no rule may pair."""
    wins, tool_error = pl.col("score") >= spec.threshold, pl.col("ends_on_tool_error")
    out_of_room = pl.col("end_reason").is_in(["context_limit", "max_total_tokens"])
    unfinished = pl.col("truncated") | (out_of_room & ~wins)
    too_long = pl.col("length") > spec.max_length if spec.max_length else pl.lit(False)
    # Among duplicates, keep the expert's trajectory, or else the first usable one.
    repeats = ~pl.col("content").is_first_distinct().over("task_id", "reason", order_by="_priority")
    return (
        rows.with_columns(
            is_winner=wins & ~unfinished,
            may_be_chosen=~unfinished & ~tool_error,
            reason=first_reason(
                failed_score=pl.col("reward").is_null(),
                too_long=too_long,
                unfinished=unfinished & (not spec.capped_losers),
                ends_on_tool_error=wins & tool_error,
            ),
            _priority=pl.when("is_expert").then(-1).otherwise(pl.int_range(pl.len())),
        )
        .with_columns(reason=pl.coalesce("reason", first_reason(duplicate=repeats)))
        .drop("_priority")
    )


def given_pairs(logs: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Like `make_pairs`, but takes the imported `logs` table's pairs with no filtering."""
    pairs = logs.drop_nulls("rejected_id").select(
        "task_id", "rejected_id", chosen_id="trajectory_id", margin=1.0
    )
    rows = _mark_unpaired(logs.with_columns(reason=None), pairs, pl.lit("not_given"))
    return pairs, rows.drop_nulls("reason").select("trajectory_id", "reason")


def make_pairs(
    rows: pl.DataFrame, spec: PairSpec, comparisons: pl.DataFrame | None = None
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Returns the pairs, and the `trajectory_id` and `reason` of each unpaired trajectory.

    With a judge's `comparisons`, only those that have a winner are candidates, at a margin of 1.
    """
    names, task_ids = rows["trajectory_id"], rows["task_id"]
    judged = None if comparisons is None else _judged_pairs(comparisons, names)
    # Row numbers replace the string ids for speed. A task gets the number of its first row.
    number, task = pl.int_range(pl.len(), dtype=pl.UInt32), pl.col("task_id")
    rows = rows.with_columns(trajectory_id=number).with_columns(
        task_id=pl.col("trajectory_id").min().over(task)
    )
    so_far = (pl.len().over(task) * (task == number)).cum_sum().gather(task)
    batches = rows.with_columns(batch=so_far // _ROWS_AT_ONCE).partition_by("batch")
    made = [_pair_batch(screen(batch, spec), spec, judged) for batch in batches or [rows]]
    pairs = pl.concat(pairs for pairs, _ in made).sort("chosen_id", "rejected_id")
    dropped = pl.concat(dropped for _, dropped in made).sort("trajectory_id")
    sides = (names.gather(pairs[side]).alias(side) for side in ("chosen_id", "rejected_id"))
    return (
        pairs.with_columns(*sides, task_ids.gather(pairs["task_id"])),
        dropped.with_columns(names.gather(dropped["trajectory_id"])),
    )


def _judged_pairs(comparisons: pl.DataFrame, names: pl.Series) -> pl.DataFrame:
    first, second, winner = map(pl.col, ("first_id", "second_id", "winner_id"))
    loser = pl.when(winner == first).then(second).otherwise(first)
    numbers = pl.int_range(len(names), dtype=pl.UInt32, eager=True)
    sides = comparisons.select(chosen_id=winner, rejected_id=loser)
    return sides.select(pl.all().replace_strict(names, numbers, default=None))


def _pair_batch(
    rows: pl.DataFrame, spec: PairSpec, judged: pl.DataFrame | None
) -> tuple[pl.DataFrame, pl.DataFrame]:
    chosen, rejected = _sides(rows.filter(pl.col("reason").is_null()), spec)
    if judged is None:
        candidates = widest_candidates(chosen, rejected, spec.max_length_gap)
    else:
        candidates = judged.unique().join(chosen, on="chosen_id").with_columns(margin=1.0)
        candidates = candidates.join(rejected, on=["task_id", "pool", "rejected_id"])
    candidates = candidates.filter(pl.col("chosen_id") != pl.col("rejected_id"))
    rows, conditions = _mark_unpaired(rows, candidates, _no_counterpart(spec)), _conditions(spec)
    for reason, condition in conditions.items():
        candidates = candidates.filter(condition)
        rows = _mark_unpaired(rows, candidates, pl.lit(reason))
    priority = pl.col("margin").round(9) if spec.rule == "best_worst" else pl.repeat(0, pl.len())
    if judged is None:
        is_allowed = pl.all_horizontal(conditions.values())
        pairs = search(on_grid(candidates), is_allowed, spec.per_task, priority)
    else:
        pairs = first_pairs(on_grid(candidates), spec.per_task, priority)
    pairs = pairs.select("task_id", "chosen_id", "rejected_id", "margin")
    rows = _mark_unpaired(rows, pairs, pl.lit("not_drawn"))
    return pairs, rows.drop_nulls("reason").select("trajectory_id", "reason")


def _sides(rows: pl.DataFrame, spec: PairSpec) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The rows that the rule may choose, and those it may reject. Equal `pool`s may be paired."""
    better, worse = rows, rows
    if spec.rule == "random":
        better, worse = rows.filter("is_winner"), rows.filter(~pl.col("is_winner"))
    # Under `expert` a task has two pools: one in which the expert is chosen, and one for the rest.
    has_two, is_expert = spec.rule == "expert", pl.col("is_expert")

    def side(own: pl.DataFrame, name: str, is_second_pool: pl.Expr, *more: str) -> pl.DataFrame:
        return own.select(
            "task_id",
            pl.col("trajectory_id").alias(f"{name}_id"),
            pl.col("reward", "tokens", "draw", *more).name.prefix(f"{name}_"),
            pool=pl.col("task_id").cast(pl.Int64) * 2 + (is_second_pool & has_two),
        )

    return side(better, "chosen", is_expert, "may_be_chosen"), side(worse, "rejected", ~is_expert)


def _no_counterpart(spec: PairSpec) -> pl.Expr:
    always = pl.lit(True)
    return {
        "random": first_reason(no_loser=pl.col("is_winner"), no_winner=always),
        "best_worst": pl.lit("alone"),
        "judge": pl.lit("no_agreed_winner"),
        "pareto": pl.lit("no_dominance"),
        "expert": first_reason(no_rollout=pl.col("is_expert"), no_expert=always),
    }[spec.rule]


def is_tie(margin: pl.Expr) -> pl.Expr:
    return margin <= ROUNDING


def is_below_margin(margin: pl.Expr, spec: PairSpec) -> pl.Expr:
    return margin < spec.margin - ROUNDING


def _conditions(spec: PairSpec) -> dict[str, pl.Expr]:
    """The filters on candidate pairs, keyed by the drop reason of a trajectory that loses all."""
    margin = pl.col("margin")
    conditions = {
        "tie": ~is_tie(margin),
        "no_winner": pl.col("chosen_may_be_chosen"),
        "below_margin": ~is_below_margin(margin, spec),
    }
    if spec.max_length_gap is not None:
        gap = (pl.col("chosen_tokens") - pl.col("rejected_tokens")).abs()
        conditions["length_gap"] = gap <= spec.max_length_gap
    return conditions


def _mark_unpaired(rows: pl.DataFrame, pairs: pl.DataFrame, reason: pl.Expr) -> pl.DataFrame:
    """Gives `reason` to the rows that have none yet and are in none of `pairs`."""
    paired = pl.concat([pairs["chosen_id"], pairs["rejected_id"]]).unique().implode()
    unpaired = ~pl.col("trajectory_id").is_in(paired)
    return rows.with_columns(reason=pl.coalesce("reason", pl.when(unpaired).then(reason)))
