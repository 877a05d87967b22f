"""Reads rows from JSON: objects one after another, or in arrays, whatever the file's ending.

The standard decoder parses each row. Streaming parsers such as ijson respell numbers (`1e5`),
refuse NaN, give no line numbers, and cannot go on after a broken row.
"""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from driftline.core import exact_json
from driftline.core.errors import BadInputError
from driftline.sources.rows import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, Row, surely_passes
from driftline.sources.templates import normalise_name
from driftline.sources.text import CHUNK_CHARACTERS

_SPACE = re.compile(r"[\s\ufeff]*")  # joined files have a byte-order mark each
_WRAPPER_KEYS = ("data", "rows", "records", "items", "examples", "results", "tasks", "samples")
_BETWEEN_ROWS = "}\n{"
"""No valid JSON holds this, not even in a string, so a cut here never splits a row."""
BLOCK_CHUNKS = 4
_SMALLEST_BLOCK = 2**17


class _Cursor:
    """A position in streamed text. It buffers little more than one row."""

    def __init__(self, chunks: Iterator[str], line: int) -> None:
        self._chunks, self._text, self._at = chunks, "", 0
        self.line = line

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        if self._text.startswith("\n{", self._at):  # the usual case, which needs no search
            self._at, self.line = self._at + 1, self.line + 1
        if self._text.startswith("{", self._at):
            return "{"
        while True:
            space = _SPACE.match(self._text, self._at)
            self._move_to(space.end() if space else self._at)
            if self._at < len(self._text) or not self._extend():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def skip_line(self) -> None:
        while (end := self._text.find("\n", self._at)) < 0:
            self._at = len(self._text)
            if not self._extend():
                return
        self._move_to(end + 1)

    def value(self) -> tuple[Any, str]:
        """The next JSON value and its text. On a fault, it raises ValueError and stays put."""
        while True:
            try:
                value, end = exact_json.DECODER.raw_decode(self._text, self._at)
            except RecursionError as error:
                raise ValueError(TOO_DEEP) from error
            except json.JSONDecodeError as error:
                # No token spans lines, so more text cannot mend a fault on a line that has ended.
                is_final = self._text.find("\n", error.pos) >= 0
                if not is_final and len(self._text) - self._at > MAX_ROW_CHARACTERS:
                    raise ValueError(TOO_LARGE) from error
                if is_final or not self._extend():
                    line = self.line + self._text.count("\n", self._at, error.pos)
                    where = f", by line {line}" if line != self.line else ""
                    cause = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise ValueError(f"not valid JSON ({cause}{where})") from error
            else:
                text = self._text[self._at : end]
                self._at = end
                if "\n" in text:  # far quicker than counting
                    self.line += text.count("\n")
                return value, text

    def _move_to(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self._at = end

    def _extend(self) -> bool:
        """Doubles the buffer, so that a long row is parsed only a few times. False at the end."""
        unread = self._text[self._at :]
        added = "".join(islice(self._chunks, max(1, len(unread) // CHUNK_CHARACTERS)))
        self._text, self._at = unread + added, 0
        return bool(added)


@dataclass(frozen=True)
class JsonBlock:
    """Whole rows as text, which any process can parse."""

    path: Path
    lines: range
    text: bytes
    """With the brace that opens the next row, so that a broken last row has its usual error."""

    def rows(self) -> Iterator[Row]:
        cursor = _Cursor(iter([self.text.decode(errors="surrogatepass")]), self.lines.start)
        return _rows(self.path, cursor, (), self.lines.stop)


def json_rows(path: Path, chunks: Iterator[str], known_columns: Collection[str]) -> Iterator[Row]:
    return _rows(path, _Cursor(chunks, 1), known_columns)


def json_rows_or_blocks(
    path: Path, chunks: Iterator[str], known_columns: Collection[str]
) -> Iterator[Row | JsonBlock]:
    """Yields blocks for as long as the text can be cut between rows, and then the rest's rows."""
    text, line = "", 1
    while True:
        text = "".join([text, *islice(chunks, BLOCK_CHUNKS)])
        if (cut := text.rfind(_BETWEEN_ROWS, _SMALLEST_BLOCK)) < 0:
            break
        end = cut + len(_BETWEEN_ROWS)
        lines = range(line, line := line + text.count("\n", 0, end))
        yield JsonBlock(path, lines, text[:end].encode(errors="surrogatepass"))
        text = text[end - 1 :]
    yield from _rows(path, _Cursor(chain([text], chunks), line), known_columns)


def _rows(
    path: Path, cursor: _Cursor, known_columns: Collection[str], stop: int | None = None
) -> Iterator[Row]:
    """Yields the rows that start before the line `stop`."""
    is_first, name = cursor.line == 1, str(path)
    while (opener := cursor.peek()) and cursor.line != stop:
        place = f"{name}, line {cursor.line}"
        if (is_array := opener == "[" and cursor.take("[")) and cursor.peek() in ("{", "]"):
            yield from _array(path, cursor)
            continue
        try:
            if is_array:
                raise ValueError('expected an object, such as {"prompt": "..."}')
            value, text = cursor.value()
        except ValueError as error:
            yield Row(place, problem=f"{error}. Mend or remove that row.")
            cursor.skip_line()
            continue
        cursor.take(",")  # rows that were cut out of an array keep theirs
        if is_first and not cursor.peek() and (inner := _wrapped_rows(value, known_columns)):
            yield from (_row(f"{path}, item {n}", item) for n, item in enumerate(inner, start=1))
        else:
            yield _row(place, value, text)
        is_first = False


def _array(path: Path, cursor: _Cursor) -> Iterator[Row]:
    """Yields an array's items. Broken JSON is fatal here: nothing marks the next row's start."""
    number = 0
    while not cursor.take("]"):
        number += 1
        place = f"{path}, line {cursor.line}, item {number}"
        try:
            if not cursor.peek():
                raise ValueError("the file ends inside the array")
            value, text = cursor.value()
            if not cursor.take(",") and cursor.peek() not in ("]", ""):
                raise ValueError("not valid JSON (no comma follows this item)")
        except ValueError as error:
            raise BadInputError(f"{place}: {error}. Mend it, or save the file again.") from error
        yield _row(place, value, text)


def _wrapped_rows(value: Any, known_columns: Collection[str]) -> list[Any] | None:
    """The rows inside a wrapper such as {"version": 1, "data": [...]}, or None if it is a row."""
    row_keys = set(map(normalise_name, known_columns)) - {"id"}
    if not isinstance(value, dict) or row_keys.intersection(map(normalise_name, value)):
        return None
    named = (part for name, part in value.items() if name.lower() in _WRAPPER_KEYS)
    lists = (part for part in named if isinstance(part, list))
    return next((part for part in lists if all(isinstance(row, dict) for row in part)), None)


def _row(place: str, value: Any, text: str | None = None) -> Row:
    if isinstance(value, dict):
        return Row(place, value, is_checked=text is not None and surely_passes(text))
    return Row(place, problem='expected an object, such as {"prompt": "..."}.')
