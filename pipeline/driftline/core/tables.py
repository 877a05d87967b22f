"""Plain-text tables and number formats. Data cards and the report each do their own escaping."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from driftline.core.secrets import redacted

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    figures: range = range(0)
    """The columns that hold numbers."""


def printable(text: str) -> str:
    """Escapes control characters, so that text cannot drive a terminal or reorder a page."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each nested setting as its dotted key and its value."""
    for name, value in settings.items():
        if isinstance(value, Mapping) and value:
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def as_written(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def settings_table(settings: Mapping[str, Any]) -> Table:
    """A table of settings by dotted key. Empty and unset values are left out."""
    pairs = (
        (name, value)
        for name, value in flattened(redacted(settings))
        if value not in (None, {}, [])
    )
    return Table(("Setting", "Value"), [(name, as_written(value)) for name, value in pairs])


def aligned(rows: Sequence[Sequence[str]], pad: Callable[[str, int], str] = str.rjust) -> str:
    """Formats rows as text. The first column is left-aligned, and `pad` aligns the others."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ([*map(str.ljust, row[:1], widths), *map(pad, row[1:], widths[1:])] for row in rows)
    return "\n".join("  ".join(cells).rstrip() for cells in lines)


def counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{n:,} {name.replace('_', ' ')}" for name, n in counts.items() if n)


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
