"""A source's row, the limits on its size, and the handling of bad rows."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from driftline.core.errors import BadInputError
from driftline.store.artifacts import Draft

MAX_ROW_CHARACTERS = 2**26
MAX_NESTING = 100
TOO_LARGE = f"the row has over {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested over {MAX_NESTING} levels deep"

T = TypeVar("T")
Form = Literal["json", "cells", "table"]


@dataclass(frozen=True)
class Row:
    place: str
    """The file and line, or the like, for error messages."""
    values: Mapping[str, Any] = field(default_factory=dict)
    problem: str | None = None
    """Why the row could not be parsed. The rows after it can still be read."""
    form: Form = "json"
    """`cells` (CSV) hold even a list as text. A `table` (Arrow) pads objects with null fields."""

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
        first: BadInputError | None = None
        made = 0
        for row in rows:
            try:
                validate_row(row)
                record = make(row)
            except BadInputError as error:
                if not self.skips:
                    hint = f"To leave such rows out, set {self.setting}.skip_bad_rows=true."
                    raise BadInputError(f"{error} {hint}" if made else str(error)) from error
                self.skipped.append((row.place, str(error)))
                first = first or error
            else:
                made += 1
                yield record
        if first and not made:
            raise BadInputError(f"No row can be used. The first: {first}") from first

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
        raise row.error(
            "broken text (a stray byte, or half of a Unicode pair). Mend the row, and save the "
            "file as UTF-8."
        ) from error
