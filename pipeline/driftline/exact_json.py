"""JSON in which a number keeps the digits that were typed, so that `3.10` never becomes `3.1`."""

import json
import math
from collections.abc import Mapping
from typing import Any, Self


class Typed(float):
    """A float that prints as it was written."""

    _text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number._text = str(text)
        return number

    def __repr__(self) -> str:
        return self._text


def _without_repeats(items: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(items)
    if len(values) < len(items):
        for key, value in items:
            if values[key] != value:
                raise ValueError(f"the key '{key}' is given twice, with different values")
    return values


DECODER = json.JSONDecoder(
    parse_float=Typed, parse_constant=lambda _: None, object_pairs_hook=_without_repeats
)
"""NaN and the infinities, which JSON does not have and pandas writes for a gap, read as null."""


def loads(text: str) -> Any:
    try:
        return DECODER.decode(text)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error


def dumps(value: Any) -> str:
    """Values that JSON lacks, such as a Parquet file's dates, are written as text."""
    if isinstance(value, Mapping):
        members = (f"{dumps(str(key))}: {dumps(item)}" for key, item in value.items())
        return f"{{{', '.join(members)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(dumps, value))}]"
    if isinstance(value, float):
        return repr(value) if isinstance(value, Typed) or math.isfinite(value) else "null"
    return json.dumps(value, ensure_ascii=False, default=str)
