"""Turn-level preference pairs: two replies to the same history.

`replies` has each turn's `trajectory_id`, `turn` and `reply`, a key that equal replies share.
Like `make_pairs`, each function also returns the drop reason of every unpaired trajectory.
"""

import polars as pl

from driftline.derive.outcomes import first_reason
from driftline.derive.pairs import ROUNDING, PairSpec, screen

_COLUMNS = ("task_id", "chosen_id", "rejected_id", "margin", "turn")


def branch_pairs(
    rows: pl.DataFrame,
    branches: pl.DataFrame,
    replies: pl.DataFrame,
    spec: PairSpec,
    *,
    keeps_ties: bool,
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """REFUEL's pairs: a branch and its parent at the turn where they fork, ranked by reward."""
    reason = pl.col("reason")
    # A duplicate of a trajectory in another pair is still usable in its own.
    rows = screen(rows, spec).with_columns(reason.replace("duplicate", None))
    sides = rows.select("trajectory_id", "task_id", "reward", "reason", "may_be_chosen")
    sides = sides.join(replies, on="trajectory_id")
    own = branches.drop_nulls("parent_id").join(sides, on=["trajectory_id", "turn"])
    candidates = own.join(sides, left_on=["parent_id", "turn"], right_on=["trajectory_id", "turn"])
    gap, child, parent = pl.col("reward") - pl.col("reward_right"), "trajectory_id", "parent_id"
    leads, is_tie = pl.when(gap > 0), gap.abs() <= ROUNDING
    candidates = candidates.with_columns(
        chosen_id=leads.then(child).otherwise(parent),
        rejected_id=leads.then(parent).otherwise(child),
        margin=gap.abs(),
        reason=first_reason(
            other_side_left_out=reason.is_not_null() | pl.col("reason_right").is_not_null(),
            same_reply=pl.col("reply") == pl.col("reply_right"),
            tie=is_tie & (not keeps_ties),
            no_winner=~is_tie & ~leads.then("may_be_chosen").otherwise("may_be_chosen_right"),
            below_margin=gap.abs() < spec.margin - ROUNDING,
        ),
    )
    return _resolve(rows, candidates)


def sibling_pairs(
    advantages: pl.DataFrame, replies: pl.DataFrame, spec: PairSpec
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Pairs the best and worst turn after each history. Equal replies merge, at their mean."""
    advantage, is_cut_off = pl.col("advantage"), pl.col("reason").eq_missing("cut_off")
    usable = advantages.filter(advantage.is_not_null(), ~is_cut_off | spec.capped_losers)
    history = ["task_id", "history", "turn"]
    distinct = (
        usable.join(replies, on=["trajectory_id", "turn"], maintain_order="left")
        .group_by(*history, "reply", maintain_order=True)
        .agg(pl.col("trajectory_id", "reason").first(), advantage.mean())
        .sort("advantage", maintain_order=True)
    )
    name, margin = pl.col("trajectory_id"), pl.col("margin")
    candidates = distinct.group_by(history).agg(
        chosen_id=name.filter(~is_cut_off).last(),
        rejected_id=name.first(),
        margin=advantage.filter(~is_cut_off).last() - advantage.first(),
    )
    candidates = candidates.filter(pl.col("chosen_id") != pl.col("rejected_id")).with_columns(
        reason=first_reason(tie=margin <= ROUNDING, below_margin=margin < spec.margin - ROUNDING)
    )
    rows = advantages.group_by("trajectory_id", maintain_order=True).agg(
        reason=first_reason(unfinished=is_cut_off.all() & (not spec.capped_losers))
    )
    return _resolve(rows, candidates)


def _resolve(rows: pl.DataFrame, candidates: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Candidates without a `reason` become pairs. A row's own reason overrides its candidate's."""
    candidates = candidates.sort("chosen_id", "rejected_id", "turn")
    pairs = candidates.filter(pl.col("reason").is_null())
    sides = ("chosen_id", "rejected_id")
    members = pl.concat(candidates.select(trajectory_id=side, shared="reason") for side in sides)
    paired = members.filter(pl.col("shared").is_null())
    dropped = (
        rows.join(paired, on="trajectory_id", how="anti")
        .join(members.unique("trajectory_id", keep="first"), on="trajectory_id", how="left")
        .select("trajectory_id", reason=pl.coalesce("reason", "shared", pl.lit("not_drawn")))
    )
    return pairs.select(_COLUMNS), dropped.sort("trajectory_id")
