"""Reduces a sample of any size to one narrow row per trajectory, a few shards at a time."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import polars as pl

from driftline.store.artifacts import Artifact

Reduce = Callable[[pl.LazyFrame, pl.LazyFrame, pl.LazyFrame], pl.LazyFrame]
"""Takes `trajectories`, `turns` and `scores`. The last may hold other samples' rows too."""

_BATCH_BYTES = 128 * 2**20
"""Measured on disk. The shards' token ids take about as much memory once they are read."""
_BATCH_SHARDS = 512


def in_batches(reduce: Reduce, inputs: Mapping[str, Artifact]) -> pl.DataFrame:
    """Applies `reduce` batch by batch. A trajectory has the same shard number in each table."""
    scores = [artifact.shards("scores") for artifact in inputs.values()]
    frames = []
    for sample in inputs.values():
        trajectories, turns = sample.shards("trajectories"), sample.shards("turns")
        for span in _spans(turns):
            tables = trajectories[span], turns[span], [s for one in scores for s in one[span]]
            frames.append(reduce(*(pl.scan_parquet(t, glob=False) for t in tables)).collect())
    return pl.concat(frames, rechunk=True)


def _spans(shards: list[Path]) -> Iterator[slice]:
    start = size = 0
    for end, shard in enumerate(shards, start=1):
        size += shard.stat().st_size
        if size >= _BATCH_BYTES or end - start == _BATCH_SHARDS or end == len(shards):
            yield slice(start, end)
            start, size = end, 0
