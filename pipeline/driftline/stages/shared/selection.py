"""For the stages that choose among trajectories: reads their rewards, and writes the choice."""

from collections.abc import Mapping

import polars as pl

from driftline.derive.outcomes import outcomes
from driftline.derive.reward import Reward, returns, worst_values
from driftline.store.artifacts import Artifact, Draft
from driftline.store.batches import in_batches
from driftline.store.rows import scan


def rewarded(
    inputs: Mapping[str, Artifact], scorer: str, reward: Reward | None, *, with_length: bool = False
) -> pl.DataFrame:
    """The trajectories' `outcomes`, with a `reward` column: the return if given, else the score."""
    worst = worst_values(scan("scores", inputs), reward) if reward else None

    def rows_of(
        trajectories: pl.LazyFrame, turns: pl.LazyFrame, scores: pl.LazyFrame
    ) -> pl.LazyFrame:
        trajectories, scores = _in_one_piece(trajectories), _in_one_piece(scores)
        rows = outcomes(trajectories, turns, scores.filter(scorer=scorer))
        if not with_length:  # so that no context is read
            rows = rows.drop("length")
        if not reward:
            return rows.with_columns(reward="score")
        totals = returns(scores, turns, reward, worst)
        with_totals = rows.join(totals, on="trajectory_id", maintain_order="left")
        return with_totals.with_columns(reward="total_return")

    return in_batches(rows_of, inputs)


def _in_one_piece(shards: pl.LazyFrame) -> pl.LazyFrame:
    """Polars would otherwise filter, group and join each small shard by itself, at a fixed cost."""
    return shards.map_batches(
        pl.DataFrame.rechunk, predicate_pushdown=False, projection_pushdown=True
    )


def write_choice(
    draft: Draft, table: str, kept: pl.DataFrame, stage: str, dropped: pl.DataFrame
) -> None:
    """Writes the `kept` rows to `table`, and lists and counts the `dropped` ones by reason."""
    draft.write_shard(0, {table: kept.to_arrow()})
    draft.write_dropped(stage, dropped.select("trajectory_id", "reason").to_arrow())
    draft.count_dropped()
