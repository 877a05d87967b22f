"""KTO's desirable and undesirable labels, and the partners for its mismatched sequences."""

import polars as pl

from driftline.derive.outcomes import first_reason
from driftline.derive.pairs import PairSpec, screen
from driftline.derive.turn_pairs import IS_CUT_OFF


def labels_from_pairs(pairs: pl.DataFrame) -> pl.DataFrame:
    """Labels chosen sides desirable and rejected sides not. One that is both gets a `reason`."""
    keys = pairs.select("task_id", pl.col("^turn$")).columns
    sides = pairs.select(
        *keys, trajectory_id=pl.concat_list("chosen_id", "rejected_id"), desirable=[True, False]
    ).explode("trajectory_id", "desirable")
    desirable = pl.col("desirable")
    return sides.group_by(*keys, "trajectory_id", maintain_order=True).agg(
        desirable.first(), reason=pl.when(desirable.n_unique() > 1).then(pl.lit("on_both_sides"))
    )


def labels_from_credit(advantages: pl.DataFrame, spec: PairSpec) -> pl.DataFrame:
    """Labels each turn by the sign of its advantage. A cut-off turn is never desirable."""
    advantage = pl.col("advantage")
    reason = first_reason(
        unfinished=IS_CUT_OFF & ((advantage > 0) | (not spec.capped_losers)),
        no_advantage=advantage.is_null() | (advantage == 0),
        below_margin=advantage.abs() < spec.margin,
    )
    return advantages.select(
        "task_id", "trajectory_id", "turn", reason=reason, desirable=advantage > 0
    )


def labels_from_threshold(rows: pl.DataFrame, spec: PairSpec) -> pl.DataFrame:
    """Labels winners desirable. Rows that pairing would drop get the same `reason` here."""
    return screen(rows, spec).select("task_id", "trajectory_id", "reason", desirable="is_winner")


def given_labels(logs: pl.DataFrame) -> pl.DataFrame:
    """Takes the labels in the imported `logs` table as they are, with no filtering."""
    reason = pl.when(pl.col("label").is_null()).then(pl.lit("not_given"))
    return logs.select("task_id", "trajectory_id", reason=reason, desirable="label")


def with_partners(labels: pl.DataFrame) -> pl.DataFrame:
    """Adds `partner_id`: a row of the next `prompt` in the same `split`, by a cyclic shift.

    It is null where a split has a single prompt. Labels of turns also get `partner_turn`.
    """
    ordered = labels.with_row_index("row").sort(
        pl.col("row").min().over("split", "prompt"), maintain_order=True
    )
    prompts = (
        ordered.with_row_index("start")
        .group_by("split", "prompt", maintain_order=True)
        .agg(pl.first("start"), size=pl.len())
    )
    start, size = pl.col("start"), pl.col("size")
    following = prompts.with_columns(
        *(pl.coalesce(own.shift(-1), own.first()).over("split") for own in (start, size)),
        alone=pl.len().over("split") == 1,
    )
    place = pl.when(~pl.col("alone")).then(start + pl.col("place") % size)
    partner = pl.lit(ordered["row"]).gather(place)
    return (
        labels.with_columns(place=pl.int_range(pl.len()).over("split", "prompt"))
        .join(following, on=["split", "prompt"], maintain_order="left")
        .select(
            *labels.columns,
            pl.col("^turn$").gather(partner).name.prefix("partner_"),
            partner_id=pl.col("trajectory_id").gather(partner),
        )
    )
