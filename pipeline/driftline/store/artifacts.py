"""An artifact while it is being written (a draft) and once it is complete."""

import json
import shutil
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from driftline import progress
from driftline.errors import DriftlineError, one_line
from driftline.hashing import file_digest
from driftline.store.files import TEMPORARY_SUFFIX, sync, written_aside
from driftline.store.schemas import SCHEMAS

FORMAT_VERSION = 1
MANIFEST = "manifest.json"

Rows = list[dict[str, Any]]


class FileRecord(BaseModel):
    sha256: str
    size: int


class Manifest(BaseModel):
    """What an artifact is and where it came from. Its presence alone means "complete"."""

    format_version: int = FORMAT_VERSION
    stage: str
    key: str
    digest: str
    spec: dict[str, Any]
    inputs: dict[str, dict[str, str]]
    counts: dict[str, int]
    details: dict[str, Any]
    warnings: list[str]
    created: str
    seconds: float
    libraries: dict[str, str]
    files: dict[str, FileRecord]


def shard_path(folder: Path, table: str, index: int) -> Path:
    return folder / table / f"{index:06d}.parquet"


@dataclass(frozen=True)
class Artifact:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: Path) -> "Artifact | None":
        """The artifact in a folder, or None if it is absent or unfinished."""
        try:
            stored = json.loads((path / MANIFEST).read_bytes())
            if stored["format_version"] > FORMAT_VERSION:
                raise DriftlineError(
                    f"{path} has store format {stored['format_version']}, and this release reads "
                    f"up to {FORMAT_VERSION}. Upgrade Driftline."
                )
            return cls(path, Manifest.model_validate(stored))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, KeyError, TypeError) as error:
            raise DriftlineError(
                f"{path / MANIFEST} is damaged ({one_line(error)}). Delete that file and run again."
            ) from error

    def shards(self, table: str) -> list[Path]:
        names = sorted(name for name in self.manifest.files if name.startswith(f"{table}/"))
        return [self.path / name for name in names]

    def read(self, table: str) -> pa.Table:
        return pq.read_table(self.shards(table), schema=SCHEMAS[table], partitioning=None)

    def require_whole(self) -> None:
        """Refuses an artifact that has lost a file or part of one."""
        for name, record in self.manifest.files.items():
            file = self.path / name
            if not file.is_file() or file.stat().st_size != record.size:
                raise DriftlineError(
                    f"{file} is missing or has changed size since it was written. Restore it, or "
                    f"delete it and {self.path / MANIFEST} and run again to rebuild it."
                )


class Draft:
    """An artifact's folder before its manifest exists. What is in it survives a crash."""

    def __init__(self, path: Path, relatives: Iterable[Path] = ()) -> None:
        self.path = path
        self.relatives = list(relatives)
        """Folders of artifacts that were made the same way from other rows."""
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
        self.warnings.append(message)

    def has_shard(self, index: int, *tables: str) -> bool:
        return all(is_whole_shard(shard_path(self.path, table, index)) for table in tables)

    def write_shard(self, index: int, tables: Mapping[str, Rows | pa.Table]) -> None:
        """Writes one shard of several tables. It counts as present only when all of them are."""
        for table in tables:  # or a crash could pair a new table with an old one
            shard_path(self.path, table, index).unlink(missing_ok=True)
        for table, rows in tables.items():
            schema = SCHEMAS[table]
            if isinstance(rows, list):
                rows = pa.Table.from_pylist(rows, schema=schema)
            with written_aside(shard_path(self.path, table, index)) as aside:
                pq.write_table(rows.select(schema.names).cast(schema), aside, compression="zstd")

    def write_dropped(self, stage: str, reasons: Iterable[tuple[str, str]], index: int = 0) -> None:
        """Writes one shard of `dropped`, from (id, reason) pairs."""
        rows = [{"stage": stage, "id": name, "reason": reason} for name, reason in reasons]
        self.write_shard(index, {"dropped": rows})

    def count_dropped(self) -> None:
        """Counts by reason what all shards of `dropped` hold, an earlier run's included."""
        reasons: Counter[str] = Counter()
        for shard in (self.path / "dropped").glob("*.parquet"):
            reasons.update(pq.ParquetFile(shard).read(["reason"])["reason"].to_pylist())
        self.counts |= {f"dropped_{reason}": count for reason, count in sorted(reasons.items())}

    def seal(self) -> dict[str, FileRecord]:
        """Syncs and digests every file that will belong to the artifact."""
        records = {}
        for file in sorted(self.path.rglob("*")):
            if file.is_file() and not file.is_relative_to(self.scratch):
                sync(file)
                record = FileRecord(sha256=file_digest(file), size=file.stat().st_size)
                records[file.relative_to(self.path).as_posix()] = record
        return records

    def clear_scratch(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)


def is_whole_shard(path: Path) -> bool:
    try:
        pq.read_metadata(path)
    except (OSError, pa.ArrowInvalid):
        return False
    return True
