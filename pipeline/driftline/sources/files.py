"""Rows from JSONL, JSON, CSV and Parquet files.

Types are never inferred, so an answer stays the text that was typed: `007`, `1/2`, `3.10`.
"""

import codecs
import csv
import gzip
import io
import json
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from driftline import progress
from driftline.errors import BadInputError, one_line

_JSON, _DELIMITED = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
SUFFIXES = (*_JSON, *_DELIMITED, ".parquet", ".gz")
_MAX_CELL = 2**24


@dataclass(frozen=True)
class Row:
    place: str
    """Where to look, for an error message."""
    values: Mapping[str, Any]


def read_file(path: Path) -> Iterator[Row]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        if suffix == ".parquet":
            yield from _parquet_rows(path)
        elif suffix in _JSON:
            yield from _json_rows(path, _text(path))
        elif suffix in _DELIMITED:
            yield from _delimited_rows(path, _text(path))
        else:
            raise BadInputError(
                f"{path} has no known ending. Save it as .jsonl, .json, .csv, .tsv or .parquet."
            )
    except (OSError, EOFError, RecursionError, zlib.error, pa.ArrowException) as error:
        raise BadInputError(f"{path} cannot be read ({one_line(error)}). Save it again.") from error


def decode(data: bytes, path: Path) -> str:
    """Text in the encodings that editors and spreadsheets save, with plain line ends."""
    has_utf16_mark = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if has_utf16_mark else "utf-8-sig")
    except UnicodeDecodeError as error:
        # Valid multi-byte UTF-8 elsewhere means damage, not another encoding.
        if has_utf16_mark or not data.decode("utf-8", "ignore").isascii():
            line = data.count(b"\n", 0, error.start) + 1
            raise BadInputError(f"{path}, line {line}: broken text. Save it as UTF-8.") from error
        progress.warn(f"{path} is not UTF-8, so it is read as Windows-1252.")
        text = data.decode("cp1252", "replace")
    if "\0" in text:
        raise BadInputError(f"{path} holds NUL bytes, so it is not plain text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _text(path: Path) -> str:
    data = path.read_bytes()
    return decode(gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data, path)


def _parquet_rows(path: Path) -> Iterator[Row]:
    rows = (row for batch in pq.ParquetFile(path).iter_batches() for row in batch.to_pylist())
    for number, values in enumerate(rows, start=1):
        yield Row(f"{path}, row {number}", values)


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    """Objects one after another, or in arrays, whatever the file's ending says."""
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=lambda _: None)
    position, line = 0, 1
    while position < len(text):
        if text[position].isspace() or text[position] == "\ufeff":  # as in joined files
            line += text[position] == "\n"
            position += 1
            continue
        try:
            value, end = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            at_fault = error.lineno if text[position] == "[" else line
            raise BadInputError(
                f"{path}, line {at_fault}: not valid JSON ({error.msg}). Mend or remove that row."
            ) from error
        is_array = isinstance(value, list)
        for number, values in enumerate(value if is_array else [value], start=1):
            place = f"{path}, item {number}" if is_array else f"{path}, line {line}"
            if not isinstance(values, dict):
                raise BadInputError(f'{place}: expected an object, such as {{"prompt": "..."}}.')
            yield Row(place, values)
        line += text.count("\n", position, end)
        position = end


def _delimited_rows(path: Path, text: str) -> Iterator[Row]:
    csv.field_size_limit(_MAX_CELL)
    first_line = text.lstrip().partition("\n")[0]
    reader = csv.reader(
        io.StringIO(text), delimiter=max(",\t;|", key=first_line.count), strict=True
    )
    header: list[str] = []
    try:
        for cells in reader:
            place = f"{path}, line {reader.line_num}"
            if not any(cell.strip() for cell in cells):
                continue
            if not header:
                header = [cell.strip() for cell in cells]
                if repeated := [name for name in header if name and header.count(name) > 1]:
                    raise BadInputError(
                        f"{place}: two columns are named '{repeated[0]}'. Rename one."
                    )
            elif any(cell.strip() for cell in cells[len(header) :]):
                raise BadInputError(
                    f"{place}: {len(cells)} cells under a header of {len(header)}. The first line "
                    "must name the columns, and a cell that holds the separator needs quotes."
                )
            else:
                cells += [""] * (len(header) - len(cells))
                yield Row(place, dict(zip(header, cells, strict=False)))
    except csv.Error as error:
        raise BadInputError(f"{path}, line {reader.line_num}: {error}. Mend its quotes.") from error
