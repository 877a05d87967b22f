"""Anthropic's Messages: blocks for thoughts and calls, and results inside the user's messages."""

from typing import Any

from driftline.core.logs import LogMessage
from driftline.sources.formats.base import (
    JOINS_NEXT,
    MAYBE_A_SUMMARY,
    SUMMARY,
    Call,
    Fields,
    Format,
    Notes,
    Part,
    Result,
    Text,
    Thought,
    assembled,
    ended,
    exchange,
    kinds_in,
    unreadable,
)
from driftline.sources.templates import as_text

_BLOCKS = ("thinking", "tool_use", "tool_result")
"""How the types end. Tools that the provider runs have such as `web_search_tool_result`."""


class Anthropic(Format):
    row_keys = ("content", "system")

    def row(self, fields: Fields, notes: Notes) -> dict[str, Any] | None:
        found: dict[str, Any] = {}
        if kinds_in(blocks := fields.list("system")) == {"text"}:
            fields.take("system")
            found["system"] = "\n".join(as_text(Fields(block)["text"]) for block in blocks)
        request = fields.list("messages")
        is_reply = fields["role"] == "assistant" or fields["stop_reason"]
        if request and Fields(request[-1])["role"] == "user":  # so it lacks its reply
            is_reply = is_reply or kinds_in(fields.list("content"))
        if request and is_reply and fields["content"] is not None:
            content = fields.list("content") or fields["content"]
            reply = [ended({"role": "assistant", "content": content}, fields)]
            if Fields(request[-1])["role"] == "assistant":  # a prefill, or the reply once more
                *request, start = request
                is_prefill = Fields(start)["content"] != content
                reply = [start | {JOINS_NEXT: True}, *reply] if is_prefill else reply
            fields.take("messages", "content", "role")
            found |= exchange(request, [reply])
        return found or None

    def message(self, given: dict[str, Any], notes: Notes) -> list[LogMessage] | None:
        if not any(kind.endswith(_BLOCKS) for kind in kinds_in(given.get("content"))):
            return None
        return assembled(given, [_part(Fields(block), notes) for block in given["content"]])


def _part(block: Fields, notes: Notes) -> Part | None:
    kind = str(block["type"])
    if kind == "text":
        return Text(block["text"])
    if kind.endswith("thinking"):
        notes.append(MAYBE_A_SUMMARY if block["thinking"] else SUMMARY)
        return Thought(block["thinking"]) if block["thinking"] else None
    if kind.endswith("tool_use"):
        return Call(block["id"], block["name"], block["input"])
    if kind.endswith("tool_result"):
        return Result(block["tool_use_id"], block["content"])
    raise unreadable(kind)
