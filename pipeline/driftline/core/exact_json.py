"""JSON in which a number keeps the digits that were typed, so that `3.10` never becomes `3.1`."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from json.encoder import encode_basestring
from typing import Any, Self

from pydantic_core import PydanticSerializationError, to_json


class _ExactFloat(float):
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
    parse_float=_ExactFloat, parse_constant=lambda _: None, object_pairs_hook=_without_repeats
)
"""Reads NaN and the infinities as null: JSON lacks them, and pandas writes NaN for a gap."""
_OWN_DECODER = json.JSONDecoder(parse_float=_ExactFloat)
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)
_SIMPLE = {str, int, bool, type(None)}


def loads(text: str) -> Any:
    try:
        return DECODER.decode(text)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error


def loads_own(text: str) -> Any:
    """Parses JSON that `dumps` wrote, without the checks that `loads` makes."""
    return _OWN_DECODER.raw_decode(text)[0]


def dumps(value: Any) -> str:
    """Writes JSON with each float's original digits. Other types, such as dates, become text."""
    if isinstance(value, str):
        return encode_basestring(value)
    if value is None:
        return "null"
    if isinstance(value, float):
        return repr(value) if isinstance(value, _ExactFloat) or math.isfinite(value) else "null"
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(dumps, value))}]"
    if isinstance(value, (dict, Mapping)):
        members = [f"{encode_basestring(str(key))}: {dumps(item)}" for key, item in value.items()]
        return f"{{{', '.join(members)}}}"
    return repr(value) if type(value) is int else _ENCODER.encode(value)


def encoded(records: list[dict[str, Any]]) -> bytes:
    """`dumps` in UTF-8, and three times as quick for flat records without floats."""
    if {type(value) for record in records for value in record.values()} <= _SIMPLE:
        with suppress(PydanticSerializationError):  # broken text gets its usual error below
            # Line ends occur only between values, where they become the spacing of `dumps`.
            return to_json(records, indent=0).replace(b",\n", b", ").replace(b"\n", b"")
    return dumps(records).encode()
