"""An imported dialogue, which is kept in the form of OpenAI's chat API, and its form as text."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from driftline.core import exact_json
from driftline.core.records import Message, ToolSchema

LogMessage = dict[str, Any]
"""`role` and `content`, and any of `tool_calls`, `tool_call_id`, `weight` and the like."""
Call = dict[str, Any]
"""A tool call's `name` and `arguments`."""

REASONING = ("reasoning_content", "reasoning", "thinking")
"""The fields that servers put a reply's reasoning in."""


@dataclass(frozen=True)
class Log:
    trajectory_id: str
    task_id: str
    messages: list[LogMessage]
    tools: list[ToolSchema] = field(default_factory=list)
    reward: float | None = None
    """The row's own. Without one, 1 or 0 for its label or its side of a pair."""
    label: bool | None = None
    rejected_id: str | None = None
    """On the chosen side of a given pair, the other side."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The rest of its row."""


def turn_places(messages: Sequence[LogMessage]) -> list[int]:
    """Where the policy's turns are. As in OpenAI's files, a reply of `weight` 0 is only context."""
    replies = ((i, m) for i, m in enumerate(messages) if m["role"] == "assistant")
    return [place for place, message in replies if message.get("weight") != 0]


def reasoning_and_content(message: LogMessage) -> tuple[str, str]:
    content = message.get("content") or message.get("refusal") or ""
    if isinstance(content, list):
        content = "\n".join(part.get("text") or part.get("refusal") or "" for part in content)
    return next(filter(None, map(message.get, REASONING)), "").strip(), content


def text_of(message: LogMessage) -> str:
    """All but its tool calls."""
    thought, content = reasoning_and_content(message)
    has_thought = any(map(message.get, REASONING))
    return f"<think>\n{thought}\n</think>\n\n{content}" if has_thought else content


def in_call_order(messages: Sequence[LogMessage]) -> list[LogMessage]:
    """Logs match results to calls by id, and most templates by position alone."""
    ordered = list(messages)
    for place, message in enumerate(messages):
        ids = [call.get("id") for call in message.get("tool_calls", ())]
        if len(ids) > 1:
            results = list(takewhile(lambda m: m["role"] == "tool", messages[place + 1 :]))
            if all(result.get("tool_call_id") in ids for result in results):
                results.sort(key=lambda result: ids.index(result.get("tool_call_id")))
                ordered[place + 1 : place + 1 + len(results)] = results
    return ordered


def loads_as_models_write(text: str) -> Any:
    try:
        return json.loads(text, strict=False)  # they write line breaks inside strings
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error


def checked_call(value: Any) -> Call:
    """From the JSON that a model wrote. Raises ValueError if that is no call."""
    if isinstance(value, dict) and isinstance(value.get("name"), str):
        arguments = value.get("arguments", value.get("parameters", {}))
        arguments = loads_as_models_write(arguments) if isinstance(arguments, str) else arguments
        if isinstance(arguments, dict):
            return {"name": value["name"], "arguments": arguments}
    raise ValueError('it needs a "name" and an object of "arguments"')


def calls_of(message: LogMessage) -> list[Call]:
    """Each call's `name` and `arguments`. Those are an object, unless the model wrote none."""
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
    """A call in the form that Driftline asks of a model whose template teaches none."""
    written = exact_json.dumps(call).replace("</tool_call>", r"<\/tool_call>")
    return f"<tool_call>\n{written}\n</tool_call>"


def as_message(message: LogMessage) -> Message:
    """As a sampled message is stored: with its calls written in its text."""
    parts = [text_of(message), *map(tagged, calls_of(message))]
    role = "system" if message["role"] == "developer" else message["role"]
    return Message(role=role, content="\n".join(filter(None, parts)))
