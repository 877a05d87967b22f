"""Readers of what each producer logs. Each turns its rows and messages into OpenAI's chat format.

A `Format` is recognised by its keys, row by row and message by message, so files may mix them.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

from driftline.core.logs import LogMessage
from driftline.sources.formats import (
    anthropic,
    envelopes,
    gemini,
    inspect_ai,
    openai_chat,
    openai_responses,
    opentelemetry,
    swe_agent,
    swift,
)
from driftline.sources.formats.base import Fields, Format, Notes
from driftline.sources.rows import Row
from driftline.sources.templates import normalise_name, without_nulls

FORMATS: tuple[Format, ...] = (
    envelopes.Envelopes(),  # first, since the others read what it takes out
    inspect_ai.Inspect(),
    opentelemetry.OpenTelemetry(),
    gemini.Gemini(),
    anthropic.Anthropic(),
    openai_responses.Responses(),
    openai_chat.Chat(),
    swe_agent.SweAgent(),
    swift.Swift(),
)
ROW_KEYS = frozenset(key for one in FORMATS for key in one.row_keys)
_BESIDE_TEXT = ("messages", "candidates")


def translated_row(row: Row, named: Collection[str]) -> Row:
    """The row with our usual columns for its producer's. The `named` columns stay in any case."""
    if not any(_is_structured(row.values[key]) for key in _row_keys_among(tuple(row.values))):
        return row
    values: dict[str, Any] = without_nulls(row.values) if row.form == "table" else dict(row.values)
    fields, translated = Fields(values), row
    for one in FORMATS:
        try:
            new = one.row(fields, row.notes) if fields.has_any(one.row_keys) else None
        except ValueError as error:
            raise row.error(f"{error}. Mend or remove the row.") from error
        if new is not None:
            translated = replace(row, values=fields.rest(keeping=named) | new)
            fields = Fields(translated.values)
    return translated


@lru_cache(maxsize=256)
def _row_keys_among(columns: tuple[str, ...]) -> list[str]:
    """The columns of which a producer's row has at least one that is no plain text."""
    keys = [name for name in columns if normalise_name(name) in ROW_KEYS]
    return keys and keys + [name for name in columns if normalise_name(name) in _BESIDE_TEXT]


def _is_structured(value: Any) -> bool:
    return isinstance(value, dict | list) or str(value).lstrip()[:1] in ("[", "{")


def translated_message(given: dict[str, Any], notes: Notes) -> Iterator[LogMessage]:
    """One message may hold several of ours, as when tool results come inside a user's message."""
    found = (one.message(given, notes) for one in FORMATS)
    return iter(next((messages for messages in found if messages is not None), [given]))
