"""Rows from JSON: objects one after another, or in arrays, whatever the file's ending says."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from driftline.core import exact_json
from driftline.core.errors import BadInputError
from driftline.sources.rows import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, Row
from driftline.sources.templates import plain_name

_SPACE = re.compile(r"[\s\ufeff]*")  # joined files have a byte-order mark each
_ENVELOPES = ("data", "rows", "records", "items", "examples", "results", "tasks")


class _Cursor:
    """A place in a text, of which little more than one row is held at a time."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces, self._text, self._at = pieces, "", 0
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
        """Raises ValueError, with what is wrong, and stays where it was."""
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
        """Doubles what is held, so that a long row is parsed only a few times."""
        held, added = self._text[self._at :], list[str]()
        size = 0
        for piece in self._pieces:
            added.append(piece)
            if (size := size + len(piece)) >= len(held):
                break
        self._text, self._at = "".join([held, *added]), 0
        return bool(added)


def json_rows(path: Path, pieces: Iterator[str], wanted: Collection[str]) -> Iterator[Row]:
    cursor, is_first = _Cursor(pieces), True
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
        if is_first and not cursor.peek() and (inner := _enveloped(value, wanted)):
            yield from (_row(f"{path}, item {n}", item) for n, item in enumerate(inner, start=1))
        else:
            yield _row(place, value)
        is_first = False


def _array(path: Path, cursor: _Cursor) -> Iterator[Row]:
    """Nothing marks where the next row starts, so broken JSON here cannot be skipped."""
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


def _enveloped(value: Any, wanted: Collection[str]) -> list[Any] | None:
    """The rows of a file that is one object, as in {"version": 1, "data": [...]}, and no row."""
    of_a_row = set(map(plain_name, wanted)) - {"id"}
    if not isinstance(value, dict) or of_a_row.intersection(map(plain_name, value)):
        return None
    inner = next((part for name, part in value.items() if name.lower() in _ENVELOPES), None)
    return inner if isinstance(inner, list) and all(isinstance(r, dict) for r in inner) else None


def _row(place: str, value: Any) -> Row:
    if isinstance(value, dict):
        return Row(place, value)
    return Row(place, problem='expected an object, such as {"prompt": "..."}.')
