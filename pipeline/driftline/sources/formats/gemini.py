"""Gemini: `contents` and `candidates` made of parts, with keys in camel or snake case."""

from collections.abc import Iterator
from typing import Any

from driftline.core.logs import LogMessage
from driftline.sources.formats.base import (
    MAYBE_A_SUMMARY,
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
    unreadable,
)
from driftline.sources.templates import as_text


class Gemini(Format):
    row_keys = ("contents",)

    def row(self, fields: Fields, notes: Notes) -> dict[str, Any] | None:
        request, candidates = fields.list("contents"), list(map(Fields, fields.list("candidates")))
        if candidates and not request and isinstance(fields["contents"], str):
            request = [{"role": "user", "content": fields["contents"]}]
        elif not any(Fields(message)["parts"] for message in request):
            return None
        fields.take("contents", "candidates", "system_instruction")
        replies = [[ended(_reply(one), one)] for one in candidates]
        found: dict[str, Any] = exchange(request, replies) if replies else {"messages": request}
        config = Fields(fields["config"])
        if system := fields["system_instruction"] or config["system_instruction"]:
            texts = [as_text(Fields(part)["text"]) for part in Fields(system).list("parts")]
            found["system"] = "\n".join(texts) or system
        if tools := fields.list("tools") or config.list("tools"):
            fields.take("tools")
            found["tools"] = list(_declared(tools))
        return found

    def message(self, given: dict[str, Any], notes: Notes) -> list[LogMessage] | None:
        if "content" in given or not isinstance(given.get("parts"), list):
            return None
        return assembled({"role": "user"} | given, [_part(one, notes) for one in given["parts"]])


def _reply(candidate: Fields) -> dict[str, Any]:
    """A candidate that was stopped before its first word has no parts."""
    return {"role": "assistant", "parts": Fields(candidate["content"]).list("parts")}


def _part(given: Any, notes: Notes) -> Part | None:
    if isinstance(given, str):
        return Text(given)
    part = Fields(given)
    call, result = Fields(part["function_call"]), Fields(part["function_response"])
    if part["function_call"]:
        return Call(call["id"], call["name"], call["args"])
    if part["function_response"]:
        return Result(result["id"], as_text(result["response"]))
    if part["thought"] and part["text"]:
        notes.append(MAYBE_A_SUMMARY)
        return Thought(part["text"])
    if part["text"] is not None:
        return Text(part["text"])
    part.take("thought", "thought_signature")
    for kind in (kind for kind, value in part.rest().items() if value is not None):
        raise unreadable(kind)
    return None


def _declared(tools: list[Any]) -> Iterator[Any]:
    for tool in tools:
        for function in map(Fields, Fields(tool).list("function_declarations")):
            schema = function["parameters_json_schema"] or _as_json_schema(function["parameters"])
            given = {"name": function["name"], "description": function["description"]}
            yield {k: v for k, v in (given | {"parameters": schema}).items() if v is not None}


def _as_json_schema(schema: Any, name: str = "") -> Any:
    """Gemini writes types in capitals."""
    if isinstance(schema, dict):
        return {key: _as_json_schema(v, key) for key, v in schema.items() if v is not None}
    if isinstance(schema, list):
        return list(map(_as_json_schema, schema))
    return schema.lower() if name == "type" and isinstance(schema, str) else schema
