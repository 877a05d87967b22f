"""Finding rows that an earlier artifact has already paid for."""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Generic, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

T = TypeVar("T")


class Reusable(Generic[T]):
    """An index from a digest column to the finished shards of related artifacts.

    Unreadable shards are passed over, and their rows are simply made again.
    """

    def __init__(
        self,
        folders: Iterable[Path],
        table: str,
        column: str,
        read: Callable[[Path], Mapping[str, T]],
    ) -> None:
        self._read = lru_cache(maxsize=16)(read)
        self._shards: dict[str, list[Path]] = {}
        for shard in (s for folder in folders for s in sorted((folder / table).glob("*.parquet"))):
            try:
                digests = pq.ParquetFile(shard).read([column])[column].unique().to_pylist()
            except (OSError, pa.ArrowInvalid):
                continue
            for digest in digests:
                self._shards.setdefault(digest, []).append(shard)

    def get(self, digest: str) -> T | None:
        for shard in self._shards.get(digest, ()):
            try:
                if (found := self._read(shard).get(digest)) is not None:
                    return found
            except (OSError, pa.ArrowInvalid):
                continue
        return None
