"""Reads a task's demonstration: one written reply, or an expert's whole dialogue."""

import re
from itertools import pairwise

from driftline.core.logs import as_message
from driftline.core.records import Message
from driftline.sources.column_names import is_blank
from driftline.sources.messages import read_messages
from driftline.sources.rows import Row
from driftline.sources.templates import fill, pick

_SETTING = "tasks.demonstration"
_DIALOGUE = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


def read_demonstration(template: str, row: Row) -> list[Message]:
    """The demonstration from its first reply to its last, or no messages if its columns are empty.

    The environment supplies the opening, so that expert and policy start from the same prompt.
    """
    if is_blank(template, row, _SETTING):
        return []
    value = pick(template, row, _SETTING)
    if not (isinstance(value, list) or (isinstance(value, str) and _DIALOGUE.match(value))):
        return [Message(role="assistant", content=fill(template, row, _SETTING))]
    messages = read_messages(value, row, "the demonstration")
    if any("tool_calls" in message for message in messages):
        raise row.error(
            "the demonstration has `tool_calls`. Write each call in its message's text, as the "
            "environment reads it, or import the dialogues with `trajectories`."
        )
    if number := next((n for n, m in enumerate(messages, start=1) if m["content"] is None), None):
        raise row.error(f"message {number} of the demonstration has no content. Mend or empty it.")
    replies = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    if not replies or any(second == first + 1 for first, second in pairwise(replies)):
        raise row.error(
            "a demonstration needs an assistant message, and never two in a row. Mend or empty it."
        )
    return list(map(as_message, messages[replies[0] : replies[-1] + 1]))
