"""Imported dialogues, which are kept in OpenAI's chat format, and their conversion to text."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import Any

from driftline.core import exact_json
from driftline.core.records import Message, ToolSchema, reply_indices

LogMessage = dict[str, Any]
"""`role` and `content`, and any of `tool_calls`, `tool_call_id`, `weight` and the like."""
Call = dict[str, Any]
"""A tool call's `name` and `arguments`."""

REASONING = ("reasoning_content", "reasoning", "thinking")
"""The fields that servers put a reply's reasoning in."""
_CUT_OFF = {
    *("length", "maxtokens", "maxoutputtokens", "modellength", "modelcontextwindowexceeded"),
    *("incomplete", "contentfilter", "safety", "recitation", "blocklist", "prohibitedcontent"),
    *("spii", "malformedfunctioncall", "abort", "error"),
}


@dataclass(frozen=True)
class Log:
    trajectory_id: str
    task_id: str
    messages: list[LogMessage]
    tools: list[ToolSchema] = field(default_factory=list)
    reward: float | None = None
    """The row's reward. If it has none, 1 or 0 according to its label or its side of a pair."""
    label: bool | None = None
    rejected_id: str | None = None
    """If this is the chosen side of an imported pair, the id of the rejected side."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The source row's other columns."""


def is_cut_off(reason: Any) -> bool:
    """Whether a reply that ended for this reason was stopped before the model had finished it."""
    return isinstance(reason, str) and reason.strip().lower().replace("_", "") in _CUT_OFF


def turn_indices(messages: Sequence[LogMessage]) -> list[int]:
    """The indices of the policy's turns. As in OpenAI's files, `weight: 0` marks mere context."""
    return [i for i in reply_indices(messages) if messages[i].get("weight") != 0]


def as_context(messages: Sequence[LogMessage]) -> list[LogMessage]:
    """The messages, with none of their replies as a turn."""
    return [m | {"weight": 0} if m["role"] == "assistant" else m for m in messages]


def role_of(message: Mapping[str, Any]) -> str:
    """Templates know OpenAI's `developer` as `system`."""
    return "system" if (role := message["role"]) == "developer" else str(role)


def opening_of(messages: Sequence[LogMessage]) -> list[Message]:
    """The messages before the first turn."""
    return list(map(as_message, messages[: turn_indices(messages)[0]]))


def prompt_and_system(opening: Sequence[Message]) -> tuple[str, str | None]:
    """A dialogue's own wording of its task, which a simulated user changes each time."""
    prompt = [message["content"] for message in opening if message["role"] == "user"][-1]
    return prompt, opening[0]["content"] if opening[0]["role"] == "system" else None


def reasoning_and_content(message: LogMessage) -> tuple[str, str]:
    content = message.get("content") or message.get("refusal") or ""
    if isinstance(content, list):
        content = "\n".join(part.get("text") or part.get("refusal") or "" for part in content)
    return next(filter(None, map(message.get, REASONING)), "").strip(), content


def text_of(message: LogMessage) -> str:
    """A message's reasoning, in `<think>` tags, and its content. Tool calls are left out."""
    thought, content = reasoning_and_content(message)
    has_thought = any(map(message.get, REASONING))
    return f"<think>\n{thought}\n</think>\n\n{content}" if has_thought else content


def in_call_order(messages: Sequence[LogMessage]) -> list[LogMessage]:
    """Sorts tool results into the order of their calls, since most templates ignore the ids."""
    ordered = list(messages)
    for place, message in enumerate(messages):
        if len(message.get("tool_calls", ())) > 1:
            ids = [call.get("id") for call in message["tool_calls"]]
            results = list(takewhile(lambda m: m["role"] == "tool", messages[place + 1 :]))
            if all(result.get("tool_call_id") in ids for result in results):
                results.sort(key=lambda result: ids.index(result.get("tool_call_id")))
                ordered[place + 1 : place + 1 + len(results)] = results
    return ordered


def call_id(number: int) -> str:
    """An id for a call that has none."""
    return f"call{number:05d}"


def with_call_ids(messages: Sequence[LogMessage]) -> Iterator[LogMessage]:
    """Adds missing tool call ids. A tool output without one answers the oldest open call.

    An output that answers no call, such as a code block's, becomes a user message.
    """
    fresh = map(call_id, count())
    waiting: list[str] = []
    for message in messages:
        if message["role"] == "assistant":
            given = message.get("tool_calls", ())
            calls = [call if "id" in call else call | {"id": next(fresh)} for call in given]
            message = message | ({"tool_calls": calls} if calls else {})
            waiting = [call["id"] for call in calls]
        elif message["role"] == "tool" and "tool_call_id" not in message:
            message = message | ({"tool_call_id": waiting.pop(0)} if waiting else {"role": "user"})
        yield message


def loads_lenient(text: str) -> Any:
    try:
        return json.loads(text, strict=False)  # models write line breaks inside strings
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error


def checked_call(value: Any) -> Call:
    """Validates a tool call that a model wrote as JSON. Raises ValueError if it is malformed."""
    if isinstance(value, dict) and isinstance(value.get("name"), str):
        arguments = value.get("arguments", value.get("parameters", {}))
        arguments = loads_lenient(arguments) if isinstance(arguments, str) else arguments
        if isinstance(arguments, dict):
            return {"name": value["name"], "arguments": arguments}
    raise ValueError('it needs a "name" and an object of "arguments"')


def calls_of(message: LogMessage) -> list[Call]:
    """A message's tool calls. Arguments that are not a JSON object stay as they were written."""
    calls = []
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
        if isinstance(arguments, str):
            with suppress(ValueError):
                parsed = exact_json.loads(arguments)
                arguments = parsed if isinstance(parsed, dict) else arguments
        calls.append({"name": name, "arguments": arguments})
    return calls


def tagged(call: Mapping[str, Any]) -> str:
    """Writes a call as a `<tool_call>` block, the format for templates that have none."""
    written = exact_json.dumps(call).replace("</tool_call>", r"<\/tool_call>")
    return f"<tool_call>\n{written}\n</tool_call>"


def as_message(message: LogMessage) -> Message:
    """Converts a logged message to the form of a sampled one, with tool calls in its text."""
    content = message.get("content")
    if len(message) > 2 or not isinstance(content, str):  # otherwise its content is all it holds
        content = "\n".join(filter(None, [text_of(message), *map(tagged, calls_of(message))]))
    return {"role": role_of(message), "content": content}


def with_sorted_keys(messages: Sequence[Message]) -> list[Message]:
    """The messages as `text_digest` needs them."""
    return [{"content": message["content"], "role": message["role"]} for message in messages]
