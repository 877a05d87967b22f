"""KTO's labels, and for each the partner whose continuation makes its mismatched sequence."""

import polars as pl

from driftline.derive.pairs import PairSpec, screen


def labels_from_pairs(pairs: pl.DataFrame) -> pl.DataFrame:
    """Each paired trajectory once. One that is both chosen and rejected gets a `reason`."""
    sides = pairs.select(
        "task_id", trajectory_id=pl.concat_list("chosen_id", "rejected_id"), desirable=[True, False]
    ).explode("trajectory_id", "desirable")
    desirable = pl.col("desirable")
    return sides.group_by("task_id", "trajectory_id", maintain_order=True).agg(
        desirable.first(), reason=pl.when(desirable.n_unique() > 1).then(pl.lit("on_both_sides"))
    )


def labels_from_threshold(rows: pl.DataFrame, spec: PairSpec) -> pl.DataFrame:
    """Winners are desirable. The rows that no pair may use get a `reason` here too."""
    return screen(rows, spec).select("task_id", "trajectory_id", "reason", desirable="is_winner")


def given_labels(logs: pl.DataFrame) -> pl.DataFrame:
    """From the `logs` table. Nothing is screened."""
    reason = pl.when(pl.col("label").is_null()).then(pl.lit("not_given"))
    return logs.select("task_id", "trajectory_id", reason=reason, desirable="label")


def with_partners(labels: pl.DataFrame) -> pl.DataFrame:
    """Adds `partner_id`: a row of the next `prompt` in the same `split`, by a cyclic shift.

    It is null where a split has a single prompt.
    """
    prompts = (
        labels.group_by("split", "prompt", maintain_order=True)
        .agg(rows="trajectory_id")
        .with_columns(
            partners=pl.coalesce(pl.col("rows").shift(-1), pl.col("rows").first()).over("split"),
            alone=pl.len().over("split") == 1,
        )
    )
    partners, place = pl.col("partners"), pl.col("place")
    return (
        labels.with_columns(place=pl.int_range(pl.len()).over("split", "prompt"))
        .join(prompts, on=["split", "prompt"], maintain_order="left")
        .select(
            *labels.columns,
            partner_id=pl.when(~pl.col("alone")).then(
                partners.list.get(place % partners.list.len())
            ),
        )
    )
