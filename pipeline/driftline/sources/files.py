"""Reads rows from JSONL, JSON, CSV and Parquet files.

Types are never inferred, so an answer stays the text that was typed: `007`, `1/2`, `3.10`.
"""

import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from driftline.core.errors import BadInputError, one_line
from driftline.sources.delimited_rows import delimited_rows
from driftline.sources.json_rows import JsonBlock, json_rows, json_rows_or_blocks
from driftline.sources.rows import Row, numbered
from driftline.sources.text import read_text

_JSON, _DELIMITED = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
SUFFIXES = (*_JSON, *_DELIMITED, ".parquet", ".gz")
_PARQUET_BATCH = 1024

T = TypeVar("T")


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
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        if suffix == ".parquet":
            batches = pq.ParquetFile(path).iter_batches(_PARQUET_BATCH)
            yield from numbered(path, (row for one in batches for row in one.to_pylist()), "table")
        elif suffix in _JSON:
            yield from read_json(path, read_text(path), known_columns)
        elif suffix in _DELIMITED:
            yield from delimited_rows(path, read_text(path), known_columns)
        else:
            raise BadInputError(
                f"{path} has no known ending. Save it as .jsonl, .json, .csv, .tsv or .parquet."
            )
    except (OSError, EOFError, UnicodeError, zlib.error, pa.ArrowException) as error:
        raise BadInputError(f"{path} cannot be read ({one_line(error)}). Save it again.") from error
