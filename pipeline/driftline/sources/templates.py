"""Column templates such as "{Body} {Question}". A row's own text is never read as a template."""

import ast
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from driftline.core import exact_json
from driftline.core.errors import suggest
from driftline.sources.rows import Row

# Braces with nothing in them stay as they are, so that "\boxed{}" needs no escaping.
_PART = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_NAME_BREAK = re.compile(r"[\s_\ufeff\u200b-]+")
_MISSING = object()


def columns_in(template: str) -> list[str]:
    return [name for name in _PART.findall(template) if name]


def as_template(written: str) -> str:
    """Puts braces around a bare column name, for settings that can only name a column."""
    return written if columns_in(written) or not written else f"{{{written}}}"


@lru_cache(maxsize=1024)
def normalise_name(name: str) -> str:
    """Normalises a column name for comparison, so that `Task ID ` matches `task_id`."""
    return _NAME_BREAK.sub("", name).casefold()


@lru_cache(maxsize=256)
def _by_plain_name(keys: tuple[Any, ...]) -> dict[str, list[Any]]:
    """Groups a row's keys by normalised name. Cached, since most rows have the same keys."""
    found: dict[str, list[Any]] = {}
    for key in keys:
        found.setdefault(normalise_name(str(key)), []).append(key)
    return found


def fill(template: str, row: Row, setting: str) -> str:
    """Fills a template: `{a}` is a column, `{a.b}` a field in it, and `{{` a literal brace."""

    def replace(match: re.Match[str]) -> str:
        if not match[1]:
            return match[0][0]
        value = _value_at(row, match[1], setting)
        if isinstance(value, Mapping | list):
            raise row.error(
                f"'{match[1]}' holds a list or an object, and {setting} needs text. Name a part of "
                f"it, as in {{{match[1]}.0.content}} or {{{match[1]}.text}}."
            )
        return as_text(value)

    return _PART.sub(replace, template).strip()


def fill_id(template: str, row: Row, setting: str) -> str:
    return as_id(fill(template, row, setting))


def as_id(text: str) -> str:
    """`1.0` becomes `1`, since pandas writes integers so beside a gap."""
    return text[:-2] if text.endswith(".0") and text[:-2].isdecimal() else text


def pick(template: str, row: Row, setting: str) -> Any:
    """The column's raw value if the template is a single column, or else the filled text."""
    whole = _PART.fullmatch(template)
    return _value_at(row, whole[1], setting) if whole and whole[1] else fill(template, row, setting)


def as_text(value: Any) -> str:
    """A value as the text that was typed. A missing one is "", and a list or an object is JSON."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, float):
        return "" if math.isnan(value) else str(value)
    return exact_json.dumps(value) if isinstance(value, (bool, list, Mapping)) else str(value)


def parse_cell(value: Any) -> Any:
    """Parses text that holds a JSON or Python list or object, as CSV cells do. Keeps all else."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (exact_json.loads, ast.literal_eval):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                if isinstance(parsed := parse(value.strip()), list | dict):
                    return parsed
    return value


def without_nulls(value: Any) -> Any:
    """Drops the null members of objects, at any depth."""
    if isinstance(value, dict):
        return {name: without_nulls(inner) for name, inner in value.items() if inner is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def usual_template(row: Row, usual_names: Iterable[str]) -> str | None:
    """A template for the first of `usual_names` that the row has."""
    return next((f"{{{name}}}" for name in usual_names if has_column(row, name)), None)


def has_column(row: Row, column: str) -> bool:
    return _find(row, column) is not _MISSING


def key_of(template: str, row: Row) -> str | None:
    """The row's own name for the column that is the whole template, if it has that column."""
    whole = _PART.fullmatch(template)
    key = _member(row, {key: key for key in row.values}, whole[1]) if whole and whole[1] else None
    return key if isinstance(key, str) else None


def _value_at(row: Row, column: str, setting: str) -> Any:
    if (value := _find(row, column)) is _MISSING:
        outer, _, name = column.rpartition(".")
        around = _find(row, outer) if outer else None
        raise row.error(
            f"{setting} needs the column '{column}', which is missing. "
            f"{suggest(name, around if isinstance(around, Mapping) else row.values)} "
            "For a literal brace, write it twice."
        )
    return value


def _find(row: Row, column: str) -> Any:
    if (value := _member(row, row.values, column)) is not _MISSING or "." not in column:
        return value
    value = row.values
    for name in column.split("."):
        value = _member(row, parse_cell(value), name)
    return value


def _member(row: Row, value: Any, name: str) -> Any:
    if isinstance(value, list):
        return value[int(name)] if name.isdecimal() and int(name) < len(value) else _MISSING
    if not isinstance(value, dict | Mapping):
        return _MISSING
    if name in value:
        return value[name]
    keys = _by_plain_name(tuple(value)).get(normalise_name(name), ())
    if len(keys) > 1:
        raise row.error(f"both '{keys[0]}' and '{keys[1]}' could be '{name}'. Rename one.")
    return value[keys[0]] if keys else _MISSING


def require_a_column(setting: str, template: str) -> None:
    if not columns_in(template):
        raise ValueError(f'{setting} names no column. Write "{{{template}}}", with braces')
