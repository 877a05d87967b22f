"""Reads rows from JSON: objects one after another, or in arrays, whatever the file's ending.

The standard decoder parses each row. Streaming parsers such as ijson respell numbers (`1e5`),
refuse NaN, give no line numbers, and cannot go on after a broken row.
"""

import json
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from driftline.core import exact_json
from driftline.core.errors import BadInputError
from driftline.sources.rows import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, Row
from driftline.sources.templates import normalise_name
from driftline.sources.text import CHUNK_CHARACTERS

_SPACE = re.compile(r"[\s\ufeff]*")  # joined files have a byte-order mark each
_WRAPPER_KEYS = ("data", "rows", "records", "items", "examples", "results", "tasks")


class _Cursor:
    """A position in streamed text. It buffers little more than one row."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks, self._text, self._at = chunks, "", 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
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

    def value(self) -> Any:
        """Parses the next JSON value. On a fault, it raises ValueError and does not advance."""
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
                self._move_to(end)
                return value

    def _move_to(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self._at = end

    def _extend(self) -> bool:
        """Doubles the buffer, so that a long row is parsed only a few times. False at the end."""
        unread = self._text[self._at :]
        added = "".join(islice(self._chunks, max(1, len(unread) // CHUNK_CHARACTERS)))
        self._text, self._at = unread + added, 0
        return bool(added)


def json_rows(path: Path, chunks: Iterator[str], known_columns: Collection[str]) -> Iterator[Row]:
    cursor, is_first = _Cursor(chunks), True
    while cursor.peek():
        place = f"{path}, line {cursor.line}"
        if (is_array := cursor.take("[")) and cursor.peek() in ("{", "]"):
            yield from _array(path, cursor)
            continue
        try:
            if is_array:
                raise ValueError('expected an object, such as {"prompt": "..."}')
            value = cursor.value()
        except ValueError as error:
            yield Row(place, problem=f"{error}. Mend or remove that row.")
            cursor.skip_line()
            continue
        cursor.take(",")  # rows that were cut out of an array keep theirs
        if is_first and not cursor.peek() and (inner := _wrapped_rows(value, known_columns)):
            yield from (_row(f"{path}, item {n}", item) for n, item in enumerate(inner, start=1))
        else:
            yield _row(place, value)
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
            value = cursor.value()
            if not cursor.take(",") and cursor.peek() not in ("]", ""):
                raise ValueError("not valid JSON (no comma follows this item)")
        except ValueError as error:
            raise BadInputError(f"{place}: {error}. Mend it, or save the file again.") from error
        yield _row(place, value)


def _wrapped_rows(value: Any, known_columns: Collection[str]) -> list[Any] | None:
    """The rows inside a wrapper such as {"version": 1, "data": [...]}, or None if it is a row."""
    row_keys = set(map(normalise_name, known_columns)) - {"id"}
    if not isinstance(value, dict) or row_keys.intersection(map(normalise_name, value)):
        return None
    inner = next((part for name, part in value.items() if name.lower() in _WRAPPER_KEYS), None)
    return inner if isinstance(inner, list) and all(isinstance(r, dict) for r in inner) else None


def _row(place: str, value: Any) -> Row:
    if isinstance(value, dict):
        return Row(place, value)
    return Row(place, problem='expected an object, such as {"prompt": "..."}.')
