"""Reading tool calls out of a reply, in the formats that chat templates teach."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from driftline.records import without_reasoning

_TAGGED = re.compile(r"<tool_call>(.*?)(</tool_call>|\Z)", re.DOTALL)
_FIRST_CALL = re.compile(r"<tool_call>|\[TOOL_CALLS\]")
_FUNCTION = re.compile(r"\s*<function=([^>]+)>")
_PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_KEY_AND_VALUE = re.compile(r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)
_NAMED_ARGUMENTS = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\](.*)", re.DOTALL)
_BARE_CALL = re.compile(r'\s*\{\s*("type":\s*"function",\s*)?"name":[^{]*"parameters":')
_NAME = re.compile(r"\s*([\w.-]+)\s*(?=<arg_key>|\Z)")


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    is_untyped: bool = False
    """True where the format writes every value as text."""


def read_calls(reply: str) -> list[ToolCall]:
    """The calls outside any reasoning. Raises ValueError if one is begun and cannot be read."""
    text = without_reasoning(reply)
    if blocks := _TAGGED.findall(text):
        return [call for block, closed in blocks for call in _tagged(block, bool(closed))]
    if "[TOOL_CALLS]" in text:  # Mistral
        return [call for part in text.split("[TOOL_CALLS]")[1:] for call in _mistral(part)]
    bare = text.strip().removeprefix("<|python_tag|>")  # Llama 3
    return list(_from_json(bare)) if _BARE_CALL.match(bare) else []


def text_before_calls(reply: str) -> str:
    """Of a reply that makes calls: its reasoning, and what it says before the first."""
    reasoning, closing, rest = reply.rpartition("</think>")
    start = _FIRST_CALL.search(rest)
    return (reasoning + closing + rest[: start.start() if start else 0]).strip()


def _tagged(block: str, is_closed: bool) -> Iterator[ToolCall]:
    if not is_closed:
        raise ValueError("it has no closing </tool_call>")
    if function := _FUNCTION.match(block):  # Qwen3-Coder, Qwen3.5 and Nemotron
        yield ToolCall(function[1], dict(_PARAMETER.findall(block)), is_untyped=True)
    elif name := _NAME.match(block):  # GLM
        yield ToolCall(name[1], dict(_KEY_AND_VALUE.findall(block)), is_untyped=True)
    else:  # Hermes, and the other Qwen models
        yield from _from_json(block)


def _mistral(part: str) -> Iterator[ToolCall]:
    if named := _NAMED_ARGUMENTS.match(part):
        yield _call({"name": named[1], "arguments": named[2]})
    else:
        yield from _from_json(part)


def _from_json(text: str) -> Iterator[ToolCall]:
    value = _parse(text)
    return map(_call, value if isinstance(value, list) and value else [value])


def _call(value: Any) -> ToolCall:
    if isinstance(value, dict) and isinstance(value.get("name"), str):
        arguments = value.get("arguments", value.get("parameters", {}))
        arguments = _parse(arguments) if isinstance(arguments, str) else arguments
        if isinstance(arguments, dict):
            return ToolCall(value["name"], arguments)
    raise ValueError('it needs a "name" and an object of "arguments"')


def _parse(text: str) -> Any:
    try:
        return json.loads(text, strict=False)  # models write line breaks inside strings
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
