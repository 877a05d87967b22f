"""Reads parts of shards, for work that has no use for whole records."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq


def read_table(shard: Path, *names: str) -> pa.Table:
    with pq.ParquetFile(shard, pre_buffer=False) as file:
        return file.read(list(names), use_threads=False)


def read_columns(shard: Path, *names: str) -> list[list[Any]]:
    """The values of each named column."""
    table = read_table(shard, *names)
    return [table[name].to_pylist() for name in names]


def largest_size(shards: Iterable[Path]) -> int:
    """About how many bytes the largest of the shards has once it is read."""
    metadata = pq.read_metadata(max(shards, key=lambda shard: shard.stat().st_size))
    return sum(metadata.row_group(n).total_byte_size for n in range(metadata.num_row_groups))
