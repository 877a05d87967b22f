"""Reads rows from Excel workbooks, sheet by sheet, with any title above the header."""

import datetime
import zipfile
from collections.abc import Collection, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any

from driftline.core import progress
from driftline.core.errors import BadInputError, one_line
from driftline.sources.headers import LINES_ABOVE_A_HEADER, known_names, require_distinct, row_under
from driftline.sources.rows import Row
from driftline.sources.templates import as_text, normalise_name

MAX_WORKBOOK_BYTES = 2**29
"""Unpacked. A workbook's texts are all held in memory."""

_Line = tuple[int, list[str]]
"""A row's number in its sheet, and its cells."""


def sheet_rows(path: Path, known_columns: Collection[str]) -> Iterator[Row]:
    """The rows of each sheet whose header has a known name, or of the first if none has."""
    import openpyxl  # not fastexcel, which rounds numbers to nine places when it gives text

    known = set(map(normalise_name, known_columns))
    try:
        with zipfile.ZipFile(path) as packed:
            if sum(part.file_size for part in packed.infolist()) > MAX_WORKBOOK_BYTES:
                raise BadInputError(
                    f"{path} unpacks to over {MAX_WORKBOOK_BYTES:,} bytes. Save it as CSV."
                )
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
            headers = {sheet: found for sheet in book if (found := _header(sheet, known))}
            wanted = [sheet for sheet, (_, names) in headers.items() if known_names(names, known)]
            for sheet, header in headers.items():
                if sheet in (wanted or list(headers)[:1]):
                    yield from _rows(f"{path}, sheet {sheet.title}", sheet, header)
                else:
                    progress.warn(f"{path}: the sheet {sheet.title} has no known column: not read.")
    except (zipfile.BadZipFile, KeyError, SyntaxError, ValueError) as error:
        raise BadInputError(f"{path} cannot be read ({one_line(error)}). Save it again.") from error


def _header(sheet: Any, known: set[str]) -> _Line | None:
    """The first row with two known names, else with one, else with anything."""
    top = islice(_lines(sheet), LINES_ABOVE_A_HEADER + 1)
    return max(top, key=lambda line: known_names(line[1], known), default=None)


def _rows(name: str, sheet: Any, header: _Line) -> Iterator[Row]:
    start, names = header[0], [cell.strip() for cell in header[1]]
    require_distinct(name, names)
    lines = _lines(sheet)
    if (first := next(lines)) != header:
        progress.warn(f"{name}: the header is in row {start}, so what is above it is not read.")
    for number, cells in chain([first], lines):
        if number > start and cells != header[1]:
            yield row_under(names, f"{name}, row {number}", cells)


def _lines(sheet: Any) -> Iterator[_Line]:
    """The rows that are not empty."""
    sheet.reset_dimensions()  # programs write wrong ones, which would cut rows off
    for number, values in enumerate(sheet.iter_rows(values_only=True), start=1):
        if any(map(str.strip, cells := list(map(_as_typed, values)))):
            yield number, cells


def _as_typed(value: Any) -> str:
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return as_text(value)
