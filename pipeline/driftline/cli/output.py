"""Formats rows as text for people and as JSON for programs."""

import json
import math
from collections.abc import Mapping, Sequence
from decimal import Decimal
from itertools import count
from typing import Any

from driftline.core.tables import aligned, printable

Rows = Sequence[Mapping[str, Any]]


def show(result: object) -> None:
    """Prints a result, which may quote users' text, with its control characters escaped."""
    print(printable(str(result)))


def distinct(names: Sequence[str]) -> list[str]:
    """Makes column names unique by numbering repeats, which a row's dict would otherwise lose."""
    result: list[str] = []
    for name in names:
        numbered = (f"{name}_{number}" for number in count(1))
        free = (one for one in numbered if one not in result and one not in names)
        result.append(next(free) if name in result else name)
    return result


def as_json(rows: Rows | Mapping[str, Any]) -> str:
    return json.dumps(_jsonable(rows), indent=1, default=str)


def as_table(names: Sequence[str], rows: Rows, null: str) -> str:
    lines = [list(names), *([_cell(row[name], null) for name in names] for row in rows)]
    return aligned(lines, str.ljust)


def _cell(value: Any, null: str) -> str:
    text = null if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if text.isprintable() else repr(text)


def _jsonable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, Decimal):  # DuckDB sums integers to 128 bits, which arrive as decimals
        return int(value) if value == int(value) else float(value)
    if isinstance(value, float) and not math.isfinite(value):  # JSON has no such numbers
        return str(value)
    return value
