"""Summarises each trajectory in one small row, from which training data is selected."""

import polars as pl

from driftline.core.records import DEMONSTRATION, IMPORTED


def outcomes(trajectories: pl.LazyFrame, turns: pl.LazyFrame, scores: pl.LazyFrame) -> pl.LazyFrame:
    """Joins the three stored tables into a row for each trajectory. `scores` are one scorer's.

    Rows keep the order of `trajectories`. `score` is null if any score failed. `draw` is a
    reproducible random number, and `content` is a hash of the replies.
    """
    # Lists become numbers first: inside a group, polars would take them one group at a time.
    reply, status = pl.col("token_ids").list.len(), pl.col("tool_status")
    narrow = turns.select(
        "trajectory_id",
        tokens=reply.cast(pl.Int64),
        length=pl.col("context_kept") + pl.col("context_added").list.len() + reply,
        has_cut_off_turn=pl.col("stop_reason") != "stop",
        ends_on_tool_error=status.is_in(["error", "timeout", "not_run"]),
        draw="seed",
        content=pl.struct("turn", pl.col("token_ids").hash()).hash(),
    )
    by_turn = narrow.group_by("trajectory_id").agg(
        pl.col("tokens").sum(),
        pl.col("length", "has_cut_off_turn").max(),
        pl.col("ends_on_tool_error").last(ignore_nulls=True).fill_null(False),
        pl.col("draw").first(),
        pl.col("content").bitwise_xor(),
    )
    value, whole = pl.col("value"), pl.when(pl.col("turn").is_null())
    by_score = scores.group_by("trajectory_id").agg(
        score=pl.when(value.null_count() == 0).then(whole.then(value).max()),
        truncated=whole.then(pl.col("status") == "truncated").max(),
    )
    is_expert = pl.col("end_reason") == DEMONSTRATION
    # Imports may have no token ids yet, and their seeds are hashes of their messages.
    is_imported = pl.col("end_reason") == IMPORTED
    return (
        trajectories.select("trajectory_id", "task_id", "end_reason", is_expert=is_expert)
        .join(by_turn, on="trajectory_id", maintain_order="left")
        .join(by_score, on="trajectory_id", maintain_order="left")
        .with_columns(content=pl.when(is_imported).then(pl.col("draw").hash()).otherwise("content"))
    )


def score_passes(passing: float | pl.Expr) -> pl.Expr:
    """`Scorer.passes`, for the rows of `scores`."""
    return (pl.col("value") >= passing) & (pl.col("status") == "ok")


def is_solved(passing: float) -> pl.Expr:
    """Whether a row of `outcomes` is a success."""
    return (pl.col("score") >= passing) & ~pl.col("truncated")


def first_reason(**conditions: pl.Expr) -> pl.Expr:
    """The name of the first condition that holds, or null."""
    return pl.coalesce(pl.when(holds).then(pl.lit(name)) for name, holds in conditions.items())


def sft_drop_reason(passing: float | None) -> pl.Expr:
    """The reason why SFT drops a trajectory, or null. It needs `passing`, or else a score over 0.

    Every turn is trained on, so one cut-off turn rules a trajectory out, whatever follows it.
    """
    score = pl.col("score")
    return first_reason(
        failed_score=score.is_null(),
        cut_off=pl.col("has_cut_off_turn"),
        unsolved=score <= 0 if passing is None else ~is_solved(passing),
    )
