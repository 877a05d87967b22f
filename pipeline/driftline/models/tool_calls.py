"""Parses the tool calls of a reply in the common form."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from driftline.core.logs import Call, checked_call, loads_lenient
from driftline.core.records import THINK_END, split_reasoning, with_tags_escaped, without_escapes
from driftline.models.dialects import call_formats

_TAGGED = re.compile(r'<tool_call(?: error="([^"]*)")?>(.*?)(</tool_call>|\Z)', re.DOTALL)
_FIRST_CALL = re.compile(r"<tool_call>|\[TOOL_CALLS\]")
_NAME_ALONE = re.compile(r"\s*[\w.-]+\s*(<arg_key>|\Z)")


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    is_untyped: bool = False
    """True if the format writes every value as text, so that numbers need converting."""


def read_calls(reply: str) -> list[ToolCall]:
    """The calls outside any reasoning. Raises ValueError if one is begun and cannot be read.

    Logs and older samples were never translated, so the commonest other formats are read too.
    """
    text = split_reasoning(reply)[1]
    if blocks := _TAGGED.findall(text):
        return [call for block in blocks for call in _in_block(*block)]
    if not call_formats.MISTRAL.is_begun_in(text):
        return _parsed(call_formats.BARE_JSON, text)
    return _parsed(call_formats.MISTRAL if "[ARGS]" in text else call_formats.MISTRAL_LIST, text)


def split_calls(reply: str) -> tuple[str, list[Call]]:
    """The text before a reply's calls, and the calls. One that cannot be read stays text."""
    try:
        calls = [{"name": call.name, "arguments": call.arguments} for call in read_calls(reply)]
    except ValueError:
        calls = []
    return text_before_calls(reply) if calls else reply, calls


def text_before_calls(reply: str) -> str:
    """A reply's reasoning and text, up to its first tool call."""
    reasoning, closing, rest = reply.rpartition(THINK_END)
    start = _FIRST_CALL.search(rest)
    return (reasoning + closing + rest[: start.start() if start else 0]).strip()


def malformed(written: str, problem: str) -> str:
    """Writes an unparsable call in the common form, so that `read_calls` raises on it too."""
    reason = problem.replace('"', "'")
    return f'<tool_call error="{reason}">{with_tags_escaped(written)}</tool_call>'


def _in_block(error: str, block: str, closed: str) -> Iterator[ToolCall]:
    if error or not closed:
        raise ValueError(error or "it has no closing </tool_call>")
    if (has_tags := block.lstrip().startswith("<function=")) or _NAME_ALONE.match(block):
        form = call_formats.trl_formats()["qwen3_5" if has_tags else "glm4moe"]
        yield from _parsed(form, f"<tool_call>{block}</tool_call>")
    else:
        value = loads_lenient(without_escapes(block))
        yield from (ToolCall(**checked_call(one)) for one in call_formats.as_list(value))


def _parsed(form: call_formats.CallFormat, text: str) -> list[ToolCall]:
    return [ToolCall(**call, is_untyped=form.is_untyped) for call in form.parse(text)[1]]
