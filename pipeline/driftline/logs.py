"""An imported dialogue, which is kept in the form of OpenAI's chat API, and its form as text."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from driftline import exact_json
from driftline.records import Message, ToolSchema

LogMessage = dict[str, Any]
"""`role` and `content`, and any of `tool_calls`, `tool_call_id`, `weight` and the like."""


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


def text_of(message: LogMessage) -> str:
    """All but its tool calls."""
    content = message.get("content") or message.get("refusal") or ""
    if isinstance(content, list):
        content = "\n".join(part.get("text") or part.get("refusal") or "" for part in content)
    thought = next(filter(None, map(message.get, REASONING)), None)
    return f"<think>\n{thought.strip()}\n</think>\n\n{content}" if thought else content


def calls_of(message: LogMessage) -> list[dict[str, Any]]:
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
