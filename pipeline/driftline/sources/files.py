"""Reads rows from JSONL, JSON, CSV and Parquet files.

Types are never inferred, so an answer stays the text that was typed: `007`, `1/2`, `3.10`.
"""

import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from driftline.core.errors import BadInputError, one_line
from driftline.sources.delimited_rows import delimited_rows
from driftline.sources.json_rows import json_rows
from driftline.sources.rows import Row, numbered
from driftline.sources.text import read_text

_JSON, _DELIMITED = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
SUFFIXES = (*_JSON, *_DELIMITED, ".parquet", ".gz")


def read_file(path: Path, known_columns: Collection[str] = ()) -> Iterator[Row]:
    """Yields a file's rows. `known_columns` helps to find a CSV header or wrapped JSON rows."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        if suffix == ".parquet":
            batches = pq.ParquetFile(path).iter_batches()
            yield from numbered(path, (row for one in batches for row in one.to_pylist()), "table")
        elif suffix in _JSON:
            yield from json_rows(path, read_text(path), known_columns)
        elif suffix in _DELIMITED:
            yield from delimited_rows(path, read_text(path), known_columns)
        else:
            raise BadInputError(
                f"{path} has no known ending. Save it as .jsonl, .json, .csv, .tsv or .parquet."
            )
    except (OSError, EOFError, UnicodeError, zlib.error, pa.ArrowException) as error:
        raise BadInputError(f"{path} cannot be read ({one_line(error)}). Save it again.") from error
