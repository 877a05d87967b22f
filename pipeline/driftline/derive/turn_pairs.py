"""Turn-level preference pairs: two replies to the same history.

`replies` has each turn's `trajectory_id`, `turn`, random `draw`, and `reply`, a key that equal
replies share. Like `make_pairs`, each function also returns why each unpaired trajectory is so.
"""

import polars as pl

from driftline.derive.outcomes import first_reason
from driftline.derive.pairs import PairSpec, is_below_margin, is_tie, screen

_COLUMNS = ("task_id", "chosen_id", "rejected_id", "margin", "turn")
_HISTORY = ("task_id", "history", "turn")
IS_CUT_OFF = pl.col("reason").eq_missing("cut_off")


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
    leads, ties = pl.when(gap > 0), is_tie(gap.abs())
    candidates = candidates.with_columns(
        chosen_id=leads.then(child).otherwise(parent),
        rejected_id=leads.then(parent).otherwise(child),
        margin=gap.abs(),
        reason=first_reason(
            other_side_left_out=reason.is_not_null() | pl.col("reason_right").is_not_null(),
            same_reply=pl.col("reply") == pl.col("reply_right"),
            tie=ties & (not keeps_ties),
            no_winner=~ties & ~leads.then("may_be_chosen").otherwise("may_be_chosen_right"),
            below_margin=is_below_margin(gap.abs(), spec),
        ),
    )
    return _resolve(rows, candidates)


def sibling_pairs(
    advantages: pl.DataFrame, replies: pl.DataFrame, spec: PairSpec
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Pairs the best and worst turn after each history. Equal replies merge, at their mean."""
    name, advantage, is_cut_off = pl.col("trajectory_id"), pl.col("advantage"), IS_CUT_OFF
    candidates = (
        _ranked_replies(advantages, replies, spec)
        .group_by(_HISTORY)
        .agg(
            chosen_id=name.filter(~is_cut_off).last(),
            rejected_id=name.first(),
            margin=advantage.filter(~is_cut_off).last() - advantage.first(),
        )
    )
    return _of_turns(
        advantages, candidates.filter(pl.col("chosen_id") != pl.col("rejected_id")), spec
    )


def half_pairs(
    advantages: pl.DataFrame, replies: pl.DataFrame, spec: PairSpec
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """SWEET-RL's pairs: after each history, random replies of the better half against the worse.

    There are up to `per_task` for a history, and no reply is in two. The median one is in neither.
    """
    twice_the_place = 2 * pl.int_range(pl.len()).over(_HISTORY) + 1
    ranked = _ranked_replies(advantages, replies, spec).with_columns(
        above=twice_the_place - pl.len().over(_HISTORY)
    )

    def drawn(*conditions: pl.Expr) -> pl.DataFrame:
        half = ranked.filter(conditions).sort("draw", maintain_order=True)
        numbered = half.with_columns(number=pl.int_range(pl.len()).over(_HISTORY))
        return numbered.filter(pl.col("number") < spec.per_task)

    better, worse = drawn(pl.col("above") > 0, ~IS_CUT_OFF), drawn(pl.col("above") < 0)
    candidates = better.join(worse, on=[*_HISTORY, "number"], nulls_equal=True).with_columns(
        chosen_id="trajectory_id",
        rejected_id="trajectory_id_right",
        margin=pl.col("advantage") - pl.col("advantage_right"),
    )
    return _of_turns(advantages, candidates, spec)


def _ranked_replies(
    advantages: pl.DataFrame, replies: pl.DataFrame, spec: PairSpec
) -> pl.DataFrame:
    """The distinct replies to each history, the worst first."""
    advantage = pl.col("advantage")
    return (
        advantages.filter(advantage.is_not_null(), ~IS_CUT_OFF | spec.capped_losers)
        .join(replies, on=["trajectory_id", "turn"], maintain_order="left")
        .group_by(*_HISTORY, "reply", maintain_order=True)
        .agg(pl.exclude("advantage").first(), advantage.mean())
        .sort("advantage", maintain_order=True)
    )


def _of_turns(
    advantages: pl.DataFrame, candidates: pl.DataFrame, spec: PairSpec
) -> tuple[pl.DataFrame, pl.DataFrame]:
    margin = pl.col("margin")
    candidates = candidates.with_columns(
        reason=first_reason(tie=is_tie(margin), below_margin=is_below_margin(margin, spec))
    )
    rows = advantages.group_by("trajectory_id", maintain_order=True).agg(
        reason=first_reason(unfinished=IS_CUT_OFF.all() & (not spec.capped_losers))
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
