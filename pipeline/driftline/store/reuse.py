"""Finds rows that a related artifact has already computed, so that they can be copied."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Generic, TypeVar

import pyarrow as pa

from driftline.core import progress
from driftline.core.errors import DriftlineError
from driftline.store.artifacts import Artifact, file_problem, is_whole_shard, shards_in
from driftline.store.columns import read_table
from driftline.store.schemas import SCHEMAS

T = TypeVar("T")


class Reusable(Generic[T]):
    """An index from a digest column to the finished shards of related artifacts.

    Damaged shards are passed over, and their rows are simply made again.
    """

    def __init__(
        self,
        folders: Iterable[Path],
        table: str,
        column: str,
        read: Callable[[Path], Mapping[str, T]],
    ) -> None:
        self._read = lru_cache(maxsize=16)(read)
        self._open, self._is_sound = cache(Artifact.open), cache(self._check)
        self._shards: dict[str, list[Path]] = {}
        for shard in (s for folder in folders for s in shards_in(folder, table)):
            with suppress(OSError, ValueError, pa.ArrowException):
                for digest in read_table(shard, column)[column].unique().to_pylist():
                    self._shards.setdefault(digest, []).append(shard)

    def __bool__(self) -> bool:
        return bool(self._shards)

    def get(self, digest: str) -> T | None:
        for shard in filter(self._is_sound, self._shards.get(digest, ())):
            with suppress(OSError, pa.ArrowInvalid):
                if (found := self._read(shard).get(digest)) is not None:
                    return found
        return None

    def _check(self, shard: Path) -> bool:
        """Whether a shard is undamaged, and so are the other tables' shards of the same number."""
        folder = shard.parents[1]
        try:
            artifact = self._open(folder)
        except DriftlineError:
            return False
        if artifact is None:
            return all(map(is_whole_shard, folder.glob(f"*/{shard.name}")))
        for name in (f"{table}/{shard.name}" for table in SCHEMAS):
            record = artifact.manifest.files.get(name)
            if record and (problem := file_problem(folder / name, record)):
                progress.warn(f"{folder / name} {problem}, so its rows are not reused.")
                return False
        return True
