"""Goes through rows that name trajectories, a few of the trajectories' shards at a time."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import TypeVar

import polars as pl

_SHARDS_AT_ONCE = 32


T = TypeVar("T")


def in_spans(
    records: pl.DataFrame,
    sides: Sequence[str],
    shards: Sequence[Path],
    read: Callable[[list[Path]], T],
) -> Iterator[tuple[pl.DataFrame, T]]:
    """Yields slices of `records`, each with a `read` of the shards that its `sides` are in.

    Adjacent records of one task stay together. The next slice's shards are read meanwhile.
    """
    with ThreadPoolExecutor(1) as reader:
        spans = _spans(records, sides, shards)
        started = ((some, reader.submit(read, own)) for some, own in spans)
        current = next(started, None)
        while current:
            (some, reading), current = current, next(started, None)
            yield some, reading.result()


def _spans(
    records: pl.DataFrame, sides: Sequence[str], shards: Sequence[Path]
) -> Iterator[tuple[pl.DataFrame, list[Path]]]:
    begin, held = 0, set[str]()
    for start, needs in groupby(_needs(records, sides, shards).iter_rows(), itemgetter(0)):
        own = {shard for _, shard in needs}
        if len(held) >= _SHARDS_AT_ONCE and not own <= held:
            yield records[begin:start], sorted(map(Path, held))
            begin, held = start, set()
        held |= own
    if records.height:
        yield records[begin:], sorted(map(Path, held))


def _needs(records: pl.DataFrame, sides: Sequence[str], shards: Sequence[Path]) -> pl.DataFrame:
    """The first row of each task, with each shard that the task needs."""
    stored = pl.scan_parquet(list(shards), glob=False, include_file_paths="shard")
    places = stored.select("trajectory_id", pl.col("shard").cast(pl.Categorical))
    task = pl.col("task_id")
    start = pl.when(task.ne_missing(task.shift())).then(pl.int_range(pl.len())).forward_fill()
    named = pl.concat(records.select(start=start, trajectory_id=side) for side in sides)
    needs = places.join(named.lazy(), on="trajectory_id").select("start", "shard").unique()
    return needs.collect(engine="streaming").sort("start")
