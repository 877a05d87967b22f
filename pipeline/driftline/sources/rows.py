"""A source's row, the limits on its size, and the handling of bad rows."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from driftline.core.errors import BadInputError
from driftline.store.artifacts import Draft

MAX_ROW_CHARACTERS = 2**26
MAX_NESTING = 100
TOO_LARGE = f"the row has over {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested over {MAX_NESTING} levels deep"
BROKEN_TEXT = (
    "broken text (a stray byte, or half of a Unicode pair). Mend the row, and save the file as "
    "UTF-8."
)
_WITHIN_A_FILE = re.compile(r", (?:line|row|item|sheet|task) ")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")

T = TypeVar("T")
Form = Literal["json", "cells", "table"]


@dataclass(slots=True)
class Row:
    place: str
    """The file and line, or the like, for error messages."""
    values: Mapping[str, Any] = field(default_factory=dict)
    problem: str | None = None
    """Why the row could not be parsed. The rows after it can still be read."""
    form: Form = "json"
    """`cells` (CSV) hold even a list as text. A `table` (Arrow) pads objects with null fields."""
    is_checked: bool = False
    """True if the row's JSON has already shown that it passes `validate_row`."""
    notes: list[str] = field(default_factory=list)
    """What its readers have to say about it. Each note completes "In 3 row(s), ..."."""

    @property
    def file(self) -> str:
        """The `place` without its line or the like. A path may have commas of its own."""
        return _WITHIN_A_FILE.split(self.place, maxsplit=1)[0]

    def error(self, message: str) -> BadInputError:
        return BadInputError(f"{self.place}: {message}")


def numbered(name: object, rows: Iterable[Mapping[str, Any]], form: Form = "json") -> Iterator[Row]:
    for number, values in enumerate(rows, start=1):
        yield Row(f"{name}, row {number}", values, form=form)


@dataclass
class RowValidator:
    """Turns rows into records. A bad row raises, or with `skips` is recorded and skipped."""

    setting: str
    skips: bool
    skipped: list[tuple[str, str]] = field(default_factory=list)
    """The place and the error message of each skipped row."""

    def apply(self, make: Callable[[Row], T], rows: Iterable[Row]) -> Iterator[T]:
        earlier, made = len(self.skipped), 0
        for row in rows:
            try:
                validate_row(row)
                record = make(row)
            except BadInputError as error:
                self.refuse(row.place, str(error), follows_a_good_row=made > 0)
            else:
                made += 1
                yield record
        if not made:
            self.refuse_all(since=earlier)

    def refuse(self, place: str, message: str, *, follows_a_good_row: bool) -> None:
        if not self.skips:
            hint = f"To leave such rows out, set {self.setting}.skip_bad_rows=true."
            raise BadInputError(f"{message} {hint}" if follows_a_good_row else message)
        self.skipped.append((place, message))

    def refuse_all(self, since: int) -> None:
        """For a source that gave no good row: raises if it gave bad ones, from number `since`."""
        if len(self.skipped) > since:
            raise BadInputError(f"No row can be used. The first: {self.skipped[since][1]}")

    def report(self, draft: Draft) -> list[tuple[str, str]]:
        """Warns of the skipped rows, and gives the id and reason of each for `dropped`."""
        if self.skipped:
            draft.warn(f"Skipped {len(self.skipped)} bad row(s). The first: {self.skipped[0][1]}")
        # Without its folder, so that moving a file changes no digest.
        return [(place.rpartition("/")[2], "bad_row") for place, _ in self.skipped]


def validate_row(row: Row) -> None:
    """Refuses a row that did not parse, is over a limit, or holds text that did not decode."""
    if row.problem:
        raise row.error(row.problem)
    if row.is_checked:
        return
    level: list[Any] = [row.values]
    for _ in range(MAX_NESTING):
        inner = (v for part in level for v in (part.values() if isinstance(part, dict) else part))
        if not (level := [value for value in inner if isinstance(value, dict | list)]):
            break
    else:
        raise row.error(f"{TOO_DEEP}. Flatten or remove it.")
    text = json.dumps(row.values, ensure_ascii=False, default=str)
    if len(text) > MAX_ROW_CHARACTERS:
        raise row.error(f"{TOO_LARGE}. Shorten or remove it.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise row.error(BROKEN_TEXT) from error


def surely_passes(text: str) -> bool:
    """Whether a row's JSON is too short, flat and plain to fail `validate_row`, which is slower."""
    # Written again, JSON grows by less than this: at worst, 1e15 becomes 18 characters.
    if len(text) > MAX_ROW_CHARACTERS // 8 or text.count("{") + text.count("[") >= MAX_NESTING:
        return False
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return not _ESCAPED_SURROGATE.search(text)
