"""OpenAI's Responses: `input` and `output` are lists of items, several of which make a reply."""

from collections.abc import Mapping
from typing import Any

from driftline.core.logs import LogMessage
from driftline.sources.formats.base import (
    JOINS_LAST,
    JOINS_NEXT,
    SUMMARY,
    Call,
    Fields,
    Format,
    Notes,
    Result,
    Thought,
    assembled,
    ended,
)

_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_KEYS = {
    "message": ("role",),
    "reasoning": ("summary", "content", "encrypted_content"),
    **dict.fromkeys((*_CALLS, *_RESULTS), ("call_id",)),
}
"""An item has one of its type's keys, which a reply that happens to be JSON does not."""
_UNFINISHED = ("incomplete", "failed", "cancelled", "in_progress")


def is_item(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    return not value.keys().isdisjoint(_KEYS.get(str(value.get("type")), ()))


class Responses(Format):
    row_keys = ("output",)

    def row(self, fields: Fields, notes: Notes) -> dict[str, Any] | None:
        if not any(map(is_item, items := fields.list("output"))):
            return None
        if fields["previous_response_id"] or Fields(fields["conversation"])["id"]:
            raise ValueError("it goes on from a stored response, whose messages it does not hold")
        fields.take("instructions", "output")
        status = "incomplete" if fields["status"] in _UNFINISHED else None
        system = {"system": fields["instructions"]} if fields["instructions"] else {}
        return system | {"output": [*items[:-1], ended(items[-1], Fields({"status": status}))]}

    def message(self, given: dict[str, Any], notes: Notes) -> list[LogMessage] | None:
        kind, fields = given.get("type"), Fields(given)
        if "role" in given or "from" in given or not isinstance(kind, str):
            return None
        if kind in _RESULTS:
            return assembled({}, [Result(fields["call_id"], fields["output"])])
        reply = ended({"role": "assistant"}, fields)
        if kind in _CALLS:
            arguments = fields["arguments"] if kind == _CALLS[0] else {"input": fields["input"]}
            call = Call(fields["call_id"], fields["name"], arguments)
            return assembled(reply | {JOINS_LAST: True}, [call])
        if kind != "reasoning":
            raise ValueError(f"is an item of type '{kind}', which cannot be trained on")
        thoughts = [Thought(Fields(part)["text"]) for part in fields.list("content")]
        if not thoughts and (fields["summary"] or fields["encrypted_content"]):
            notes.append(SUMMARY)
        return assembled(reply | {JOINS_NEXT: True}, thoughts)
