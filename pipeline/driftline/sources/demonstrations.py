"""A task's demonstration: one written reply, or an expert's whole dialogue."""

import ast
import json
import re
from contextlib import suppress
from itertools import pairwise
from typing import Any

from driftline.errors import BadInputError
from driftline.records import Message
from driftline.sources.files import Row
from driftline.sources.templates import columns_in, fill, value_at

_SETTING = "tasks.demonstration"
_ROLES = ("system", "user", "assistant", "tool")
_DIALOGUE = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


def read_demonstration(template: str, row: Row) -> list[Message]:
    """The messages from its first reply to its last, or none if its columns are empty.

    The environment supplies the opening, so that expert and policy start from the same prompt.
    """
    values = [value_at(row, column, _SETTING) for column in columns_in(template)]
    if len(values) == 1 and (dialogue := _as_list(values[0], row)) is not None:
        return _replies_and_feedback(dialogue, row) if dialogue else []
    if not any(fill(f"{{{column}}}", row, _SETTING) for column in columns_in(template)):
        return []
    return [Message(role="assistant", content=fill(template, row, _SETTING))]


def _as_list(value: Any, row: Row) -> list[Any] | None:
    """A CSV file holds a dialogue as text: in JSON, or from pandas, in Python's notation."""
    if not (isinstance(value, str) and _DIALOGUE.match(value)):
        return value if isinstance(value, list) else None
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, RecursionError):
            return list(parse(value.strip()))
    raise BadInputError(
        f"{row.place}: the demonstration starts as a list of messages and is not valid JSON. Mend "
        "or empty it."
    )


def _replies_and_feedback(dialogue: list[Any], row: Row) -> list[Message]:
    messages = []
    for number, given in enumerate(dialogue, start=1):
        fields = given if isinstance(given, dict) else {}
        role, content = str(fields.get("role")).strip().lower(), fields.get("content")
        if role not in _ROLES or not isinstance(content, str) or fields.get("tool_calls"):
            raise BadInputError(
                f"{row.place}: message {number} of the demonstration needs a `role` "
                f"({', '.join(_ROLES)}) and text as its `content`, with any tool call written in "
                "that text."
            )
        messages.append(Message(role=role, content=content))
    replies = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    if not replies or any(second == first + 1 for first, second in pairwise(replies)):
        raise BadInputError(
            f"{row.place}: a demonstration needs an assistant message, and never two in a row. "
            "Mend or empty it."
        )
    return messages[replies[0] : replies[-1] + 1]
