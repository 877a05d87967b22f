"""Validates messages and tools, and converts them to OpenAI's chat format."""

from collections.abc import Mapping
from typing import Any

from driftline.core.logs import REASONING, LogMessage, reasoning_and_content
from driftline.core.records import ToolSchema
from driftline.sources.formats import translated_message
from driftline.sources.formats.base import (
    JOINS_LAST,
    JOINS_NEXT,
    Fields,
    says_cut_off,
    unreadable,
)
from driftline.sources.formats.openai_responses import is_item
from driftline.sources.rows import Row
from driftline.sources.templates import as_text, parse_cell, without_nulls

_OWN_ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLES = {
    **{role: role for role in _OWN_ROLES},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}
_SAID = {"content", "value", "parts", "tool_calls"}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_NO_LOSS = {
    **dict.fromkeys(("loss", "train", "training", "trainable"), ("false", "0")),
    **dict.fromkeys(("loss_mask", "step_loss_mask", "loss_scale"), ("false", "0", "0.0")),
    **dict.fromkeys(("is_demo", "masked"), ("true", "1")),
}
"""The fields and values by which producers say what OpenAI says with `weight: 0`."""


def is_dialogue(value: Any) -> bool:
    """Whether a cell holds a message or a list of them, as opposed to text or several texts."""
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, (dict, Mapping)):
        return False
    return bool({"role", "from"} & _lower_keys(first).keys()) or is_item(first)


def holds_messages(value: Any) -> bool:
    """Like `is_dialogue`, but also true of text that parses as messages with known roles."""
    if not isinstance(value, str):
        return is_dialogue(value)
    parsed = parse_cell(value)
    speakers = (
        (_lower_keys(m) for m in parsed if isinstance(m, Mapping)) if is_dialogue(parsed) else ()
    )
    return any(
        is_item(m) or (str(m.get("role", m.get("from"))).lower() in _ROLES and m.keys() & _SAID)
        for m in speakers
    )


def read_messages(value: Any, row: Row, column: str) -> list[LogMessage]:
    given = parse_cell(value)
    if not isinstance(given, list):
        if not is_dialogue(given):
            raise row.error(
                f"{column} must be a list of messages, in valid JSON, and it is "
                f"{as_text(value)[:60]!r}. Mend or remove the row."
            )
        given = [given]
    messages: list[LogMessage] = []
    has_pieces = False
    for number, message in enumerate(given, start=1):
        try:
            for one in [message] if is_plain(message) else _read(_unpadded(message, row), row):
                messages.append(one)
                has_pieces = has_pieces or JOINS_LAST in one or JOINS_NEXT in one
        except ValueError as error:
            raise row.error(f"message {number} of {column} {error}.") from error
    return _with_pieces_joined(messages) if has_pieces else messages


def read_tools(value: Any, row: Row) -> list[ToolSchema]:
    """The row's tool schemas, each in OpenAI's wrapper, which ShareGPT's files leave out."""
    if not (tools := _unpadded(parse_cell(value), row)):
        return []
    tools = [tools] if isinstance(tools, Mapping) else tools
    if not (isinstance(tools, list) and all(isinstance(tool, Mapping) for tool in tools)):
        raise row.error(
            'the tools must be a list of JSON schemas. Mend them, or set trajectories.tools to "".'
        )
    return [t if "function" in t else {"type": "function", "function": _function(t)} for t in tools]


def _function(tool: Mapping[str, Any]) -> dict[str, Any]:
    """A flat definition, as all but OpenAI's chat API have them."""
    extra = ("cache_control", *(["type"] if tool.get("type") in ("function", "custom") else []))
    kept = {name: value for name, value in tool.items() if name not in extra}
    return {"parameters" if name == "input_schema" else name: v for name, v in kept.items()}


def _read(given: Any, row: Row) -> list[LogMessage]:
    fields = _lower_keys(given) if isinstance(given, (dict, Mapping)) else {}
    translated = translated_message(fields, row.notes)
    return [_message(given if one is fields else one) for one in translated]


def _with_pieces_joined(pieces: list[LogMessage]) -> list[LogMessage]:
    """Makes one reply of the reasoning, text and calls that a producer logs as separate items."""
    messages: list[LogMessage] = []
    is_open = False
    for piece in pieces:
        joins = piece.pop(JOINS_LAST, False) or is_open
        is_open = piece.pop(JOINS_NEXT, False)
        if joins and messages and messages[-1]["role"] == piece["role"] == "assistant":
            piece = _joined(messages.pop(), piece)
        messages.append(piece)
    return messages


def _joined(first: LogMessage, second: LogMessage) -> LogMessage:
    thoughts, texts = zip(*map(reasoning_and_content, (first, second)), strict=True)
    both = {
        "reasoning_content": "\n".join(filter(None, thoughts)),
        "tool_calls": [*first.get("tool_calls", ()), *second.get("tool_calls", ())],
    }
    return first | second | {"content": "".join(texts)} | {k: v for k, v in both.items() if v}


def _unpadded(value: Any, row: Row) -> Any:
    """Drops the nulls that Arrow adds to a tool call for the arguments of all other calls."""
    if row.form != "table":
        return value
    if is_dialogue(value) and isinstance(value, Mapping):  # its own null content is no padding
        return {name: without_nulls(part) for name, part in value.items()}
    return without_nulls(value)


def _lower_keys(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Lower-cases the keys, and drops nulls, which Arrow adds for other messages' fields."""
    return {str(k).strip().lower(): value for k, value in fields.items() if value is not None}


def is_plain(given: Any) -> bool:
    """Whether the value is a role and a text that are already in OpenAI's format, as most are."""
    return (
        type(given) is dict
        and tuple(given) == ("role", "content")
        and given["role"] in _OWN_ROLES
        and type(given["content"]) is str
    )


def _message(given: Any) -> LogMessage:
    fields = _lower_keys(given) if isinstance(given, (dict, Mapping)) else {}
    if "role" not in fields and "from" not in fields:
        raise ValueError("needs `role` and `content`, or `from` and `value`")
    speaker = str(fields.pop("role", None) or fields.pop("from", None)).strip().lower()
    if speaker not in _ROLES:
        raise ValueError(f"has the role '{speaker}'. Use system, user, assistant or tool")
    calls = parse_cell(fields.pop("tool_calls", None) or fields.pop("function_call", None))
    if speaker == "function_call":
        calls = parse_cell(fields.pop("value", None) or fields.pop("content", None)) or "none"
    content = fields.pop("content") if "content" in fields else fields.pop("value", None)
    message = {"role": _ROLES[speaker], "content": _content(content, _ROLES[speaker])} | fields
    if calls:
        if message["role"] != "assistant":
            raise ValueError("makes a tool call and is not the assistant's")
        message["tool_calls"] = [_call(c) for c in (calls if isinstance(calls, list) else [calls])]
    elif content is None and not fields.get("refusal") and not _has_content_key(given):
        raise ValueError("has no `content` or `value`")
    if message["role"] == "assistant":
        message |= _marks(fields)
    if fields.get("weight", 1) not in (0, 1):
        raise ValueError("has a `weight` that is neither 0 nor 1")
    for name in (*REASONING, "refusal"):
        if not isinstance(fields.get(name, ""), str):
            raise ValueError(f"has a `{name}` that is not text")
    return message


def _marks(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A reply's `weight` and `finish_reason`, where its producer says them in other words."""
    marks: dict[str, Any] = {}
    if any(as_text(fields[name]).lower() in _NO_LOSS[name] for name in _NO_LOSS.keys() & fields):
        marks["weight"] = 0
    if says_cut_off(Fields(fields)):
        marks["finish_reason"] = "length"
    return marks


def _has_content_key(given: Mapping[str, Any]) -> bool:
    return any(str(key).strip().lower() in ("content", "value") for key in given)


def _content(content: Any, role: str) -> str | list[dict[str, Any]] | None:
    if content is None or isinstance(content, str):
        return content
    parts = [content] if isinstance(content, Mapping) else content
    if not isinstance(parts, list):
        return as_text(content)
    parts = [
        {"type": "text", "text": p} if isinstance(p, str) and role != "tool" else p for p in parts
    ]
    if all(map(_is_text_part, parts)) and (parts or role != "tool"):
        return [_lower_keys(part) for part in parts]
    kinds = [part.get("type") for part in parts if isinstance(part, Mapping)]
    if role == "tool" and not any(str(kind).startswith(("image", "input_")) for kind in kinds):
        return as_text(content)  # a tool's result, logged as the JSON that it was
    kind = next((kind for kind in kinds if kind not in _TEXT_PARTS), None)
    raise unreadable(kind)


def _is_text_part(part: Any) -> bool:
    return (
        isinstance(part, Mapping)
        and part.get("type") in _TEXT_PARTS
        and isinstance(part.get("refusal") or part.get("text"), str)
    )


def _call(given: Any) -> dict[str, Any]:
    """A tool call in OpenAI's format. String arguments stay as written, even if not valid JSON."""
    fields = _lower_keys(given) if isinstance(given, Mapping) else {}
    function = parse_cell(fields.pop("function", None))
    if function is None or (isinstance(function, str) and "arguments" in fields):  # Inspect's name
        arguments = fields.pop("arguments", None) or fields.pop("parameters", None)
        function = {
            "name": function or fields.pop("name", None),
            "arguments": arguments or fields.pop("args", {}),
        }
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise ValueError('has a tool call that is not JSON with a "name" and "arguments"')
    return fields | {"type": "function", "function": dict(function)}
