"""An artifact while it is being written (a draft) and once it is complete."""

import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from driftline.core import progress
from driftline.core.concurrency import batched, in_threads
from driftline.core.errors import DriftlineError, one_line
from driftline.core.hashing import file_digest
from driftline.core.secrets import hidden
from driftline.distributed.placement import Service
from driftline.store.columns import read_table
from driftline.store.files import TEMPORARY_SUFFIX, atomic_write, sync
from driftline.store.manifests import MANIFEST, FileRecord, Manifest
from driftline.store.schemas import OPTIONAL, SCHEMAS

RELEASE = "release"
"""The stage of an artifact that a user has named. Its key is that name."""

PARQUET = {"compression": "zstd", "write_page_checksum": True}
_READERS = 4
_UNLISTED = "is no part of the release"

Rows = list[dict[str, Any]]
Starter = Callable[..., AbstractContextManager[Service]]


@dataclass(frozen=True)
class Damage:
    file: Path
    problem: str

    def __str__(self) -> str:
        return f"{self.file} {self.problem}"


class DamageError(DriftlineError):
    def __init__(self, damage: Damage, folder: Path) -> None:
        super().__init__(damage, folder)  # so that it survives pickling
        self.damage, self._folder = damage, folder

    def __str__(self) -> str:
        if self._folder.parent.name == RELEASE:
            if self.damage.problem == _UNLISTED:
                return f"{self.damage}. Move it elsewhere."
            return (
                f"{self.damage}. Restore it from a copy, as `driftline pull` does, "
                "or delete the release's folder."
            )
        manifest = self._folder / MANIFEST
        doomed = "it" if self.damage.file == manifest else f"it and {manifest}"
        return f"{self.damage}. Restore it, or delete {doomed} and run again to rebuild it."


def shard_path(folder: Path, table: str, index: int) -> Path:
    return folder / table / f"{index:06d}.parquet"


def shards_in(folder: Path, table: str) -> list[Path]:
    """A table's shards that have been written so far, whether or not a manifest lists them."""
    return sorted((folder / table).glob("*.parquet"))


def shard_beside(shard: Path, table: str, folder: Path | None = None) -> Path:
    """Another table's shard of the same number, in this shard's artifact or else in `folder`."""
    return (folder or shard.parents[1]) / table / shard.name


def lists_table(manifest: Manifest, table: str) -> bool:
    return shard_path(Path(), table, 0).as_posix() in manifest.files


@dataclass(frozen=True)
class Artifact:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: Path) -> "Artifact | None":
        """The artifact in a folder, or None if it is absent or unfinished."""
        try:
            return cls(path, Manifest.parse((path / MANIFEST).read_bytes(), path))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValueError as error:
            damage = Damage(path / MANIFEST, f"is damaged ({one_line(error)})")
            raise DamageError(damage, path) from error

    def shards(self, table: str) -> list[Path]:
        names = sorted(name for name in self.manifest.files if name.startswith(f"{table}/"))
        return [self.path / name for name in names]

    def has(self, table: str) -> bool:
        return lists_table(self.manifest, table)

    def read(self, table: str) -> pa.Table:
        return pq.read_table(self.shards(table), schema=SCHEMAS[table], partitioning=None)

    def damage(self, *, quick: bool = False) -> Iterator[Damage]:
        """Yields each mismatch with the manifest. `quick` hashes only files newer than it."""
        if not self.manifest.is_intact:
            yield Damage(self.path / MANIFEST, "has changed since it was written")
        written = (self.path / MANIFEST).stat().st_mtime_ns if quick else None

        def find(files: list[tuple[str, FileRecord]]) -> list[Damage]:
            found = ((name, file_problem(self.path / name, one, written)) for name, one in files)
            return [Damage(self.path / name, problem) for name, problem in found if problem]

        for some in in_threads(_READERS, find, batched(self.manifest.files.items(), 64)):
            yield from some
        if self.manifest.stage == RELEASE:  # other tools read it by pattern, not by manifest
            for file in self.unlisted_files():
                if not any(part.startswith(".") for part in file.relative_to(self.path).parts):
                    yield Damage(file, _UNLISTED)

    def unlisted_files(self) -> list[Path]:
        """The files in the artifact's folder that its manifest does not list."""
        known = {self.path / name for name in (*self.manifest.files, MANIFEST)}
        return sorted(file for file in self.path.rglob("*") if file.is_file() and file not in known)

    def require_intact(self, *, quick: bool = False) -> None:
        for damage in self.damage(quick=quick):
            raise DamageError(damage, self.path)


def shards_of(table: str, artifacts: Iterable[Artifact]) -> list[Path]:
    return [shard for artifact in artifacts for shard in artifact.shards(table)]


def file_problem(file: Path, record: FileRecord, trusted_until: int | None = None) -> str | None:
    """Says how a file differs from its record, or returns None if it does not.

    A file of the right size that was last modified before `trusted_until` is not read.
    """
    try:
        stat = file.stat()
        if stat.st_size != record.size:
            return f"has {stat.st_size:,} bytes, and was written with {record.size:,}"
        is_trusted = trusted_until is not None and stat.st_mtime_ns < trusted_until
        if not is_trusted and file_digest(file) != record.sha256:
            return "has changed since it was written"
    except FileNotFoundError:
        return "is missing"
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    return None


class Draft:
    """An artifact's folder before its manifest exists. What is in it survives a crash."""

    def __init__(
        self, path: Path, relatives: Iterable[Path] = (), service: Starter | None = None
    ) -> None:
        self.path = path
        self.started = time.monotonic()
        self.service = service
        """The job's `service`, in a form that can be sent to another process."""
        self.relatives = list(relatives)
        """The folders of the other artifacts in the job's family, whose rows may be reused."""
        self.scratch = path / "scratch"
        """Kept for a resumed run and removed on completion."""
        self.counts: dict[str, int] = {}
        self.details: dict[str, Any] = {}
        self.warnings: list[str] = []
        path.mkdir(parents=True, exist_ok=True)
        for leftover in path.rglob(f".*{TEMPORARY_SUFFIX}"):
            leftover.unlink()

    def warn(self, message: str) -> None:
        progress.warn(message)
        self.warnings.append(hidden(message))

    def has_shard(self, index: int, *tables: str) -> bool:
        return all(is_whole_shard(shard_path(self.path, table, index)) for table in tables)

    def write_shard(self, index: int, tables: Mapping[str, Rows | pa.Table]) -> None:
        """Writes one shard of several tables. It counts as present only when all of them are."""
        for table in tables:  # otherwise a crash could pair a new table with an old one
            shard_path(self.path, table, index).unlink(missing_ok=True)
        for table, rows in tables.items():
            schema = SCHEMAS[table]
            if isinstance(rows, list):
                rows = pa.Table.from_pylist(rows, schema=schema)
            for name in set(OPTIONAL.get(table, ())) & set(schema.names):
                if name not in rows.column_names or rows[name].null_count == len(rows):
                    schema = schema.remove(schema.get_field_index(name))
            with atomic_write(shard_path(self.path, table, index)) as aside:
                pq.write_table(rows.select(schema.names).cast(schema), aside, **PARQUET)

    def copy_shard(self, index: int, table: str, source: Path) -> None:
        with atomic_write(shard_path(self.path, table, index)) as aside:
            shutil.copyfile(source, aside)

    def write_dropped(
        self, stage: str, reasons: Iterable[tuple[str, str]] | pa.Table, index: int = 0
    ) -> None:
        """Writes one shard of `dropped`, from (id, reason) pairs or from a table of the two."""
        if not isinstance(reasons, pa.Table):
            pairs = list(reasons)
            reasons = pa.table([[pair[i] for pair in pairs] for i in (0, 1)], ["id", "reason"])
        rows = reasons.rename_columns(["id", "reason"])
        stages = pa.repeat(stage, len(rows))
        self.write_shard(index, {"dropped": rows.append_column("stage", stages)})

    def count_dropped(self) -> None:
        """Adds the `dropped` table's totals by reason to `counts`, an earlier run's included."""
        reasons: Counter[str] = Counter()
        for shard in shards_in(self.path, "dropped"):
            found = read_table(shard, "reason")["reason"].value_counts().to_pylist()
            reasons.update({one["values"]: one["counts"] for one in found})
        self.counts |= {f"dropped_{reason}": count for reason, count in sorted(reasons.items())}

    def clear_scratch(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)


def sync_and_digest(folder: Path, without: Path | None = None) -> dict[str, FileRecord]:
    """Flushes each file in a folder to disk, and returns their digests and sizes by path."""

    def record(file: Path) -> tuple[str, FileRecord]:
        sync(file)
        found = FileRecord(sha256=file_digest(file), size=file.stat().st_size)
        return file.relative_to(folder).as_posix(), found

    files = sorted(file for file in folder.rglob("*") if file.is_file())
    kept = (file for file in files if not (without and file.is_relative_to(without)))
    return dict(in_threads(_READERS, record, kept))


def is_whole_shard(path: Path) -> bool:
    """Checks a shard by its Parquet page checksums, for when no manifest has its digest yet."""
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as shard:
            shard.read()
    except (OSError, ValueError, pa.ArrowException):
        return False
    return True
