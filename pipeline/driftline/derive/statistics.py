"""Summary statistics of a data set: lengths, and overlap between held-out and training prompts."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain

import polars as pl

RUN_OF_WORDS = 13
"""Prompts that share this many consecutive words are near-duplicates, as in the GPT-3 paper."""


def spread(values: pl.Series) -> dict[str, float] | None:
    known = values.drop_nulls().cast(pl.Float64)
    if known.is_empty():
        return None
    value = pl.first()
    figures = known.to_frame().select(
        least=value.min(),
        median=value.median(),
        mean=value.mean(),
        p90=value.quantile(0.9, "linear"),
        most=value.max(),
    )
    return figures.row(0, named=True)


def lengths(turns: pl.LazyFrame) -> tuple[str, pl.DataFrame]:
    """Each trajectory's `turns` and `length`, and the unit: characters if there are no tokens."""
    rows = turns.group_by("trajectory_id").agg(
        turns=pl.len(),
        tokens=pl.col("token_ids").list.len().cast(pl.Int64).sum(),
        characters=pl.col("text").str.len_chars().cast(pl.Int64).sum(),
    )
    frame = rows.sort("trajectory_id").collect()
    unit = "tokens" if frame["tokens"].sum() else "characters"
    return unit, frame.select("trajectory_id", "turns", length=unit)


def with_length_gaps(pairs: pl.DataFrame, lengths: pl.DataFrame) -> pl.DataFrame:
    """Adds `gap`: the chosen side's length minus the rejected side's."""
    for side in ("chosen", "rejected"):
        names = {"trajectory_id": f"{side}_id", "length": side}
        side_lengths = lengths.select(*names).rename(names)
        pairs = pairs.join(side_lengths, on=f"{side}_id", maintain_order="left")
    return pairs.with_columns(gap=pl.col("chosen") - pl.col("rejected"))


def longer_side(gaps: pl.Series) -> dict[str, float]:
    """The shares of pairs in which the `chosen` side is the longer, and the `rejected` one."""
    sides = {"chosen": gaps > 0, "rejected": gaps < 0}
    return {side: int(is_longer.sum()) / len(gaps) for side, is_longer in sides.items()}


def overlap(held_out: Collection[str], trained: Iterable[str]) -> dict[str, int]:
    """How many held-out prompts equal a training prompt, and how many others are close to one."""
    wanted = {run for prompt in held_out for run in _runs(prompt)}
    prompts = set(trained)
    found = wanted.intersection(chain.from_iterable(map(_runs, prompts))) if wanted else set()
    others = [prompt for prompt in held_out if prompt not in prompts]
    return {
        "held_out": len(held_out),
        "equal": len(held_out) - len(others),
        "close": sum(not found.isdisjoint(_runs(prompt)) for prompt in others),
    }


def ngrams(words: Sequence[str], size: int) -> Iterator[tuple[str, ...]]:
    """Each run of `size` consecutive words."""
    return zip(*(words[start:] for start in range(size)), strict=False)


def _runs(prompt: str) -> Iterator[tuple[str, ...]]:
    return ngrams(prompt.split(), RUN_OF_WORDS)
