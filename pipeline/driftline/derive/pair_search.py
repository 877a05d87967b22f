"""Finds a task's pairs without listing all of its candidates, whose number grows as a square.

A frame of `chosen` or of `rejected` rows has a `task_id`, a `pool`, and columns that begin with the
name of its side. Any chosen row and any rejected row of one pool are a candidate.
"""

import polars as pl

_CANDIDATES_AT_ONCE = 2**20

_TASK, _ROW, _COLUMN = pl.col("task_id"), pl.col("row"), pl.col("column")
_MARGIN = pl.col("chosen_reward") - pl.col("rejected_reward")
_NUMBER = pl.int_range(pl.len())


def widest_candidates(
    chosen: pl.DataFrame, rejected: pl.DataFrame, gap: int | None
) -> pl.DataFrame:
    """A few candidates for each row: those with the widest `margin` that it can have.

    If any of a row's candidates has some margin, a side that may be chosen, or a length gap within
    `gap`, then so has one of these. They therefore tell which rows can be paired, and why not.
    """
    # Of equal rewards, the lowest is the first row and the highest the last, so the two differ.
    chosen = chosen.sort("chosen_reward", "chosen_id", descending=True)
    rejected = rejected.sort("rejected_reward", "rejected_id")
    eligible, others = (chosen.filter(chosen_may_be_chosen=may) for may in (True, False))
    found = [
        chosen.join(rejected.unique("pool", keep="first").drop("task_id"), on="pool"),
        *(
            some.unique("pool", keep="first").join(rejected.drop("task_id"), on="pool")
            for some in (eligible, others)
        ),
    ]
    if gap is not None and eligible.height and rejected.height:
        found += _first_within(eligible, rejected, gap), _first_within(rejected, eligible, gap)
    return pl.concat(one.select(found[0].columns) for one in found).with_columns(margin=_MARGIN)


def _first_within(own: pl.DataFrame, others: pl.DataFrame, gap: int) -> pl.DataFrame:
    """Joins each row to the first of `others` in its pool whose tokens are within `gap` of its."""
    tokens = pl.col("^.*_tokens$").alias("tokens").cast(pl.Int64)
    both = pl.concat(
        [
            own.select("pool", tokens, other=pl.lit(others.height, pl.Int64)),
            others.select("pool", tokens, other=_NUMBER),
        ]
    )
    longest = both.select(pl.col("tokens").max()).item()
    reach = min(gap, longest) + 1
    # On one axis, with pools so far apart that no window spans two.
    place = pl.col("pool") * (longest + reach) + pl.col("tokens")
    windows = (pl.col("other").rolling_min_by(by, f"{reach}i") for by in (place, -place))
    first = both.select(pl.min_horizontal(windows)).to_series().head(own.height)
    numbered = others.drop("task_id", "pool").with_columns(other=_NUMBER)
    return own.with_columns(other=first).join(numbered, on="other")


def on_grid(candidates: pl.DataFrame) -> pl.DataFrame:
    """Shuffles each task's two sides into the `row` and `column` of a grid, by their draws."""
    return candidates.with_columns(
        row=pl.col("chosen_draw").rank("dense").over(_TASK).cast(pl.Int64),
        column=pl.col("rejected_draw").rank("dense").over(_TASK).cast(pl.Int64),
    ).with_columns(diagonals=pl.min_horizontal(_ROW.max(), _COLUMN.max()).over(_TASK))


def first_pairs(grid: pl.DataFrame, count: int, priority: pl.Expr) -> pl.DataFrame:
    """Each task's `count` pairs of the highest `priority`.

    Among equals the grid is read along its diagonals, which uses every row before repeating any.
    """
    diagonal, step = (_ROW - _COLUMN) % pl.col("diagonals"), pl.max_horizontal(_ROW, _COLUMN)
    ordered = grid.sort(_TASK, -priority, diagonal, step, _ROW, "chosen_id", "rejected_id")
    return ordered.filter(_TASK.ne_missing(_TASK.shift(min(count, grid.height))))


def search(
    widest: pl.DataFrame, is_allowed: pl.Expr, count: int, priority: pl.Expr
) -> pl.DataFrame:
    """The `first_pairs` among all allowed candidates, given the allowed `widest` ones `on_grid`.

    Diagonals are read in order, and a chosen row drops out once it cannot displace a pair found so
    far. Draws are random and each row has a candidate, so n rows cost about count * n * log n.
    """
    chosen = (
        widest.sort(priority, descending=True)
        .unique("chosen_id", keep="first")
        .select(_TASK, "pool", "^chosen_.*$", _ROW, "diagonals", best=priority)
    )
    rejected = widest.unique("rejected_id").select(
        "pool", "^rejected_.*$", _COLUMN, slot=_COLUMN % pl.col("diagonals")
    )
    pairs, start = widest.clear(), 0
    while chosen.height:
        rejected = rejected.join(chosen, on="pool", how="semi")
        each = _per_diagonal(chosen, rejected)
        end = start + max(1, min(start, _CANDIDATES_AT_ONCE // each))
        # Branches share their draws, so even one diagonal may be too large to hold.
        for some in chosen.iter_slices(max(1, chosen.height * _CANDIDATES_AT_ONCE // each)):
            found = _on_diagonals(some, rejected, start, end).filter(is_allowed).collect()
            pairs = first_pairs(pl.concat([pairs, found.select(pairs.columns)]), count, priority)
        bars = pairs.with_columns(bar=priority).group_by(_TASK).agg(pl.min("bar"), pl.len())
        beaten = chosen.join(bars.filter(pl.col("len") >= count), on=_TASK).filter(
            pl.col("best") <= pl.col("bar")
        )
        chosen = chosen.filter(pl.col("diagonals") > end).join(beaten, on="chosen_id", how="anti")
        start = end
    return pairs


def _per_diagonal(chosen: pl.DataFrame, rejected: pl.DataFrame) -> int:
    """At most how many candidates one diagonal holds, in all tasks together."""
    fullest = rejected.group_by("pool", "slot").len().group_by("pool").agg(pl.max("len"))
    return int(chosen.join(fullest, on="pool")["len"].cast(pl.Int64).sum())


def _on_diagonals(
    chosen: pl.DataFrame, rejected: pl.DataFrame, start: int, end: int
) -> pl.LazyFrame:
    diagonals = pl.col("diagonals")
    return (
        chosen.lazy()
        .with_columns(diagonal=pl.int_ranges(start, diagonals.clip(upper_bound=end)))
        .explode("diagonal")
        .with_columns(slot=(_ROW - pl.col("diagonal")) % diagonals)
        .join(rejected.lazy(), on=["pool", "slot"])
        .with_columns(margin=_MARGIN)
    )
