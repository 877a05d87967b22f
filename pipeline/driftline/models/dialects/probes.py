"""Probes: messages of recognisable text, rendered to see what a chat template puts around it."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from driftline.core.errors import BadInputError
from driftline.core.logs import LogMessage, call_id
from driftline.core.records import ToolSchema, shared_prefix

Template = Callable[[Sequence[LogMessage], Sequence[ToolSchema], bool], str]
"""A chat template. Takes messages, tools and whether to add the prompt; raises BadInputError."""

QUESTION, THOUGHT, ANSWER = "probe-question", "probe-thought", "probe-answer"
FOLLOW_UP, RESULT, PURPOSE, VALUE = "probe-more", "probe-result", "probe-purpose", "probe-value"
NAME, CALL_ID = "probe_tool", call_id(0)
ARGUMENTS = {"count": 7, "text": VALUE}
_PROPERTIES = {
    "count": {"type": "integer", "description": "A number"},
    "text": {"type": "string", "description": "A word"},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["text"]}
TOOL: ToolSchema = {
    "type": "function",
    "function": {"name": NAME, "description": PURPOSE, "parameters": _PARAMETERS},
}
NUMBERED = re.compile(r"probe-\d+-text")
TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s\"]+\]")
_TAG_OR_CHARACTER = re.compile(rf"{TAG.pattern}|.", re.DOTALL)


def said(role: str, content: str) -> LogMessage:
    return {"role": role, "content": content}


def numbered(roles: Sequence[str]) -> list[LogMessage]:
    """A message of each role, whose text `NUMBERED` finds."""
    return [said(role, f"probe-{i}-text") for i, role in enumerate(roles)]


def call_message(count: int = 1, as_text: bool = False, first_id: str = CALL_ID) -> LogMessage:
    function = {"name": NAME, "arguments": json.dumps(ARGUMENTS) if as_text else ARGUMENTS}
    ids = (first_id, call_id(1))[:count]
    calls = [{"type": "function", "id": one, "function": function} for one in ids]
    return said("assistant", "") | {"tool_calls": calls}


def try_render(
    template: Template,
    *messages: LogMessage,
    tools: Sequence[ToolSchema] = (),
    prompt: bool = False,
) -> str:
    """Renders the probe question and then `messages`. Returns "" if the template refuses."""
    try:
        return template([said("user", QUESTION), *messages], tools, prompt)
    except BadInputError:
        return ""


def after_question(template: Template, *messages: LogMessage, **options: Any) -> str:
    """The part of what `try_render` gives that follows the question."""
    return try_render(template, *messages, **options).partition(QUESTION)[2]


def before_answer(template: Template) -> str:
    """What stands between the question and the text of a plain reply."""
    return after_question(template, said("assistant", ANSWER)).partition(ANSWER)[0]


def common_prefix(first: str, *others: str) -> str:
    """The longest common prefix that does not end inside a tag."""
    pieces = _TAG_OR_CHARACTER.findall(first)
    shared = min(shared_prefix(pieces, _TAG_OR_CHARACTER.findall(other)) for other in others)
    return "".join(pieces[:shared])
