"""Reads rows from CSV and TSV files, with any usual separator and any title above the header."""

import csv
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path

from driftline.core import progress
from driftline.core.errors import BadInputError
from driftline.sources.headers import LINES_ABOVE_A_HEADER, known_names, require_distinct, row_under
from driftline.sources.rows import MAX_ROW_CHARACTERS, TOO_LARGE, Row
from driftline.sources.templates import normalise_name

_SEPARATORS = ",\t;|"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_FENCE = "```"


def delimited_rows(
    path: Path, chunks: Iterator[str], known_columns: Collection[str]
) -> Iterator[Row]:
    """Yields the rows under the header, which `known_columns` tells apart from a title."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = _lines(path, chunks)
    top = list(islice(lines, LINES_ABOVE_A_HEADER + 1))
    start, separator = _find_header(top, set(map(normalise_name, known_columns)))
    if any(line.strip(f"{separator} \n") and not _EXCEL_HINT.match(line) for line in top[:start]):
        progress.warn(
            f"{path}: the header is on line {start + 1}, so what is above it is not read."
        )
    is_fenced = any(line.startswith(_FENCE) for line in top[:start])  # as copied from a chat
    first = "".join(top[start : start + 1])
    is_spaced = 0 < first.count(separator) == first.count(f"{separator} ")  # as typed by hand
    latest = ""  # the reader does not tell whether its last line had a line end
    tracked = (latest := line for line in chain(top[start:], lines))
    reader = csv.reader(tracked, delimiter=separator, skipinitialspace=is_spaced, strict=True)
    header: list[str] = []
    while True:
        place = f"{path}, line {start + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:  # an open quote swallows later rows, so none can be skipped
            raise BadInputError(f"{place}: {error}. Mend its quotes.") from error
        if cells is None:
            return
        names = [cell.strip().strip("\ufeff") for cell in cells]
        if not any(names) or names == header:  # joined files have a header each
            continue
        if is_fenced and names == [_FENCE]:
            continue
        if not header:
            header = names
            require_distinct(place, header)
        elif any(names[len(header) :]):
            yield Row(
                place,
                problem=f"{len(cells)} cells under a header of {len(header)} ({', '.join(header)}"
                "). The header must name the columns, and a cell with the separator needs quotes.",
            )
        elif len(cells) < len(header) and not latest.endswith("\n"):
            yield Row(
                place, problem="the file ends in the middle of this row. Complete or remove it."
            )
        else:
            yield row_under(header, place, cells)


def _find_header(top: list[str], known: set[str]) -> tuple[int, str]:
    """The header's index and separator: the first line with two known names, else one, else any.

    csv.Sniffer and DuckDB go by the table's shape, so they take a padded title for the header and
    fail on one column or on short rows.
    """
    hints = {index: m[1] for index, line in enumerate(top) if (m := _EXCEL_HINT.fullmatch(line))}
    candidates = [((False, 0, 0, 0), ",")]
    quotes = 0
    for index, line in enumerate(top):
        for separator in list(hints.values())[:1] or _SEPARATORS:
            with suppress(csv.Error):
                cells = [c for c in next(csv.reader([line], delimiter=separator)) if c.strip()]
                matches = known_names(cells, known)
                is_header = matches > 0 and quotes % 2 == 0  # and not a table inside a cell
                rank = is_header, matches + 1, -index, len(cells)
                if cells and index not in hints:
                    candidates.append((rank, separator))
        quotes += line.count('"')
    (_, _, negated_index, _), separator = max(candidates, key=itemgetter(0))
    return -negated_index, separator


def _lines(path: Path, chunks: Iterator[str]) -> Iterator[str]:
    unfinished: list[str] = []
    number = 1
    for chunk in chunks:
        *ended, rest = chunk.split("\n")
        for line in ended:
            yield "".join([*unfinished, line, "\n"])
            unfinished, number = [], number + 1
        unfinished.append(rest)
        if sum(map(len, unfinished)) > MAX_ROW_CHARACTERS:
            raise BadInputError(f"{path}, line {number}: {TOO_LARGE}. Shorten or remove it.")
    if last := "".join(unfinished):
        yield last
