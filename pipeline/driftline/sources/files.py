"""Reads rows from JSONL, JSON, CSV, Excel and Parquet files, and saved `datasets` folders.

Types are never inferred, so an answer stays the text that was typed: `007`, `1/2`, `3.10`.
"""

import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from driftline.core import progress
from driftline.core.errors import BadInputError, one_line
from driftline.sources.delimited_rows import delimited_rows
from driftline.sources.json_rows import JsonBlock, json_rows, json_rows_or_blocks
from driftline.sources.rows import Row, numbered
from driftline.sources.sheet_rows import sheet_rows
from driftline.sources.text import read_text

_JSON, _DELIMITED = (".jsonl", ".ndjson", ".json", ".traj"), (".csv", ".tsv")
_PACKED = (".gz", ".zst", ".zstd")
SUFFIXES = (*_JSON, *_DELIMITED, ".parquet", ".xlsx", *_PACKED)
_SAVED_SPLITS = "dataset_dict.json"
_PARQUET_BATCH = 1024

T = TypeVar("T")


def is_saved_data_set(path: Path) -> bool:
    """Whether `datasets` wrote this folder with `save_to_disk`."""
    parts = (path / name for name in ("state.json", "dataset_info.json"))
    return (path / _SAVED_SPLITS).is_file() or all(part.is_file() for part in parts)


def files_in(folder: Path) -> tuple[list[Path], list[Path]]:
    """A folder's files of rows at any depth, and its other files. Hidden ones are in neither."""
    found, others = list[Path](), list[Path]()
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "~$", "__MACOSX")):  # Excel's lock files start with ~$
            continue
        if is_saved_data_set(path) or (path.is_file() and path.suffix.lower() in SUFFIXES):
            found.append(path)
        else:
            inner, rest = files_in(path) if path.is_dir() else ([], [path])
            found, others = found + inner, others + rest
    return found, others


def read_file(path: Path, known_columns: Collection[str] = ()) -> Iterator[Row]:
    """Yields a file's rows. `known_columns` helps to find a CSV header or wrapped JSON rows."""
    return _read(path, known_columns, json_rows)


def read_rows_or_blocks(path: Path, known_columns: Collection[str]) -> Iterator[Row | JsonBlock]:
    """Like `read_file`, but leaves most of a long JSONL file in blocks, to be parsed elsewhere."""
    return _read(path, known_columns, json_rows_or_blocks)


def _read(
    path: Path,
    known_columns: Collection[str],
    read_json: Callable[[Path, Iterator[str], Collection[str]], Iterator[T]],
) -> Iterator[Row | T]:
    suffix = Path(path.stem if path.suffix.lower() in _PACKED else path).suffix.lower()
    try:
        if path.is_dir():
            yield from _saved_rows(path)
        elif suffix == ".xlsx":
            yield from sheet_rows(path, known_columns)
        elif suffix == ".parquet":
            batches = pq.ParquetFile(path).iter_batches(_PARQUET_BATCH)
            yield from numbered(path, (row for one in batches for row in one.to_pylist()), "table")
        elif suffix in _JSON:
            yield from read_json(path, read_text(path), known_columns)
        elif suffix in _DELIMITED:
            yield from delimited_rows(path, read_text(path), known_columns)
        elif suffix == ".eval":
            raise BadInputError(f"{path}: convert it with `inspect log convert --to json`.")
        else:
            raise BadInputError(
                f"{path} has no known ending. Save it as .jsonl, .json, .csv, .tsv, .xlsx or "
                ".parquet."
            )
    except (OSError, EOFError, UnicodeError, zlib.error, pa.ArrowException) as error:
        raise BadInputError(f"{path} cannot be read ({one_line(error)}). Save it again.") from error


def _saved_rows(folder: Path) -> Iterator[Row]:
    import datasets

    rows = datasets.load_from_disk(str(folder))
    if isinstance(rows, datasets.DatasetDict):
        splits = ", ".join(rows)
        if len(rows) > 1 and "train" not in rows:
            raise BadInputError(f"{folder} has the splits {splits}. Name the folder of one.")
        if len(rows) > 1:
            progress.warn(f"{folder} has the splits {splits}, and only train is read.")
        rows = rows["train" if "train" in rows else splits]
    return numbered(folder, rows, "table")
