"""Inspect's samples: whole dialogues, with letters for scores and the last reply given twice."""

from typing import Any

from driftline.core.logs import LogMessage
from driftline.sources.formats.base import (
    SUMMARY,
    Fields,
    Format,
    Notes,
    Part,
    Text,
    Thought,
    assembled,
    ended,
    kinds_in,
    unreadable,
)
from driftline.sources.templates import as_id, as_text

_GRADES = {"C": 1, "P": 0.5, "I": 0, "N": 0}


class Inspect(Format):
    row_keys = ("epoch",)

    def row(self, fields: Fields, notes: Notes) -> dict[str, Any] | None:
        choices = Fields(fields["output"]).list("choices")
        scores = {name: Fields(one).rest() for name, one in Fields(fields["scores"]).rest().items()}
        if not (messages := fields.list("messages")) or not (choices or scores):
            return None
        fields.take("id", "messages", "output", "scores", "events", "attachments")
        attachments = Fields(fields["attachments"]).rest()
        messages = [_message(_resolved(message, attachments)) for message in messages]
        replies = [n for n, one in enumerate(messages) if Fields(one)["role"] == "assistant"]
        if choices and replies:
            messages[replies[-1]] = ended(messages[replies[-1]], Fields(choices[0]))
        name, epoch = as_id(as_text(fields["id"])), as_id(as_text(fields["epoch"]))
        own = fields["uuid"] or (name if epoch == "1" else f"{name}/epoch{epoch}")
        found = {"id": own, "sample_id": name, "messages": messages}
        for score in scores.values():
            score["value"] = _GRADES.get(str(score.get("value")), score.get("value"))
        if len(scores) == 1 and fields["reward"] is None:
            found["reward"] = next(iter(scores.values()))["value"]
        listed = (Fields(event).list("tools") for event in reversed(fields.list("events")))
        more = {"scores": scores, "tools": _resolved(next(filter(None, listed), []), attachments)}
        return found | {name: value for name, value in more.items() if value}

    def message(self, given: dict[str, Any], notes: Notes) -> list[LogMessage] | None:
        if "reasoning" not in kinds_in(given.get("content")):
            return None
        return assembled(given, [_part(Fields(part), notes) for part in given["content"]])


def _message(given: Any) -> Any:
    """Replies that came with the task are context, and the model reads a tool's error."""
    fields = Fields(given)
    if fields["role"] == "assistant" and fields["source"] == "input":
        return given | {"weight": 0}
    error = Fields(fields["error"])["message"]
    return given | {"content": f"Error: {error}"} if error and not fields["content"] else given


def _resolved(value: Any, attachments: dict[str, Any]) -> Any:
    if isinstance(value, dict) and attachments:
        return {name: _resolved(inner, attachments) for name, inner in value.items()}
    if isinstance(value, list):
        return [_resolved(inner, attachments) for inner in value]
    if isinstance(value, str) and value.startswith("attachment://"):
        return attachments.get(value.removeprefix("attachment://"), value)
    return value


def _part(part: Fields, notes: Notes) -> Part | None:
    if part["type"] == "text":
        return Text(part["text"])
    if part["type"] != "reasoning":
        raise unreadable(part["type"])
    if part["redacted"] or not (thought := part["reasoning"] or part["text"]):
        notes.append(SUMMARY)
        return None
    return Thought(thought)
