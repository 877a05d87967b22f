"""Rows from CSV and its relatives, wherever the header is and whatever separates the cells."""

import csv
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path

from driftline.core import progress
from driftline.core.errors import BadInputError
from driftline.sources.rows import MAX_ROW_CHARACTERS, TOO_LARGE, Row
from driftline.sources.templates import plain_name

_SEPARATORS = ",\t;|"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_LINES_ABOVE_A_HEADER = 30


def delimited_rows(path: Path, pieces: Iterator[str], wanted: Collection[str]) -> Iterator[Row]:
    """`wanted` holds names that the columns may have, by which the header is told from a title."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = _lines(path, pieces)
    top = list(islice(lines, _LINES_ABOVE_A_HEADER + 1))
    start, separator = _find_header(top, set(map(plain_name, wanted)))
    if any(line.strip(f"{separator} \n") and not _EXCEL_HINT.match(line) for line in top[:start]):
        progress.warn(
            f"{path}: the header is on line {start + 1}, so what is above it is not read."
        )
    first = "".join(top[start : start + 1])
    is_spaced = 0 < first.count(separator) == first.count(f"{separator} ")  # as typed by hand
    latest = ""
    noted = (latest := line for line in chain(top[start:], lines))
    reader = csv.reader(noted, delimiter=separator, skipinitialspace=is_spaced, strict=True)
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
        if not header:
            header = _require_distinct(names, place)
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
            cells += [""] * (len(header) - len(cells))
            yield Row(
                place,
                {n: cell or None for n, cell in zip(header, cells, strict=False) if n},
                form="cells",
            )


def _find_header(top: list[str], wanted: set[str]) -> tuple[int, str]:
    """The first line with two wanted names, or else one, or else any cell, and its separator."""
    hints = {place: m[1] for place, line in enumerate(top) if (m := _EXCEL_HINT.fullmatch(line))}
    candidates = [((False, 0, 0, 0), ",")]
    quotes = 0
    for place, line in enumerate(top):
        for separator in list(hints.values())[:1] or _SEPARATORS:
            with suppress(csv.Error):
                cells = [c for c in next(csv.reader([line], delimiter=separator)) if c.strip()]
                matches = len(wanted.intersection(map(plain_name, cells)))
                is_header = matches > 0 and quotes % 2 == 0  # and not a table inside a cell
                if cells and place not in hints:
                    candidates.append(
                        ((is_header, min(matches, 2) + 1, -place, len(cells)), separator)
                    )
        quotes += line.count('"')
    (_, _, place, _), separator = max(candidates, key=itemgetter(0))
    return -place, separator


def _require_distinct(names: list[str], place: str) -> list[str]:
    seen: set[str] = set()
    for name in filter(None, names):
        if name in seen:
            raise BadInputError(f"{place}: two columns are named '{name}'. Rename one.")
        seen.add(name)
    return names


def _lines(path: Path, pieces: Iterator[str]) -> Iterator[str]:
    begun: list[str] = []
    number = 1
    for piece in pieces:
        *ended, rest = piece.split("\n")
        for line in ended:
            yield "".join([*begun, line, "\n"])
            begun, number = [], number + 1
        begun.append(rest)
        if sum(map(len, begun)) > MAX_ROW_CHARACTERS:
            raise BadInputError(f"{path}, line {number}: {TOO_LARGE}. Shorten or remove it.")
    if last := "".join(begun):
        yield last
