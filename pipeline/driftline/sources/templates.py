"""Column templates such as "{Body} {Question}". A row's own text is never read as a template."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from driftline.errors import BadInputError, suggest
from driftline.sources.files import Row

# Braces with nothing in them stay as they are, so that "\boxed{}" needs no escaping.
_PART = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


def columns_in(template: str) -> list[str]:
    return [name for name in _PART.findall(template) if name]


def fill(template: str, row: Row, setting: str) -> str:
    """`{a}` is a column, `{a.b}` a field inside it, and `{{` and `}}` are literal braces."""

    def replace(match: re.Match[str]) -> str:
        return _cell(row, match[1], setting) if match[1] else match[0][0]

    text = _PART.sub(replace, template).strip()
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadInputError(f"{row.place}: half of a Unicode pair. Mend that row.") from error
    return text


def usual_template(row: Row, usual_names: Sequence[str]) -> str | None:
    """A template for the first of `usual_names` that the row has."""
    return next((f"{{{name}}}" for name in usual_names if _key(row.values, name)), None)


def _key(values: Mapping[str, Any], name: str) -> str | None:
    if name in values:
        return name
    return next((key for key in values if key.strip().lower() == name.strip().lower()), None)


def value_at(row: Row, column: str, setting: str) -> Any:
    value: Any = row.values
    for name in [column] if _key(value, column) else column.split("."):
        if isinstance(value, Mapping) and (key := _key(value, name)):
            value = value[key]
        elif isinstance(value, list) and name.isdecimal() and int(name) < len(value):
            value = value[int(name)]
        else:
            known = value if isinstance(value, Mapping) else row.values
            raise BadInputError(
                f"{row.place}: {setting} needs the column '{column}', which is missing. "
                f"{suggest(name, known)} For a literal brace, write it twice."
            )
    return value


def _cell(row: Row, column: str, setting: str) -> str:
    value = value_at(row, column, setting)
    if isinstance(value, Mapping | list):
        raise BadInputError(
            f"{row.place}: '{column}' holds a list or an object, and {setting} needs text. Name a "
            f"part of it, as in {{{column}.0.content}} or {{{column}.text}}."
        )
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else str(value)
