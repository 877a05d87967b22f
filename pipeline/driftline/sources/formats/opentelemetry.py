"""OpenTelemetry's GenAI conventions: a span's input and output messages, of typed parts."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from driftline.core.logs import LogMessage
from driftline.sources.formats.base import (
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
from driftline.sources.rows import Row
from driftline.sources.templates import as_text

_INPUT, _OUTPUT = "gen_ai.input.messages", "gen_ai.output.messages"
_SYSTEM, _TOOLS = "gen_ai.system_instructions", "gen_ai.tool.definitions"


class OpenTelemetry(Format):
    row_keys = ("attributes", "genai.input.messages")

    def row(self, fields: Fields, notes: Notes) -> dict[str, Any] | None:
        span = fields if fields[_INPUT] else _attributes(fields)
        if not span[_INPUT]:
            return None
        span.take(_INPUT, _OUTPUT, _SYSTEM, _TOOLS)
        outputs, reasons = span.list(_OUTPUT), span.list("gen_ai.response.finish_reasons")
        ending = Fields({"finish_reason": reasons[0]} if len(reasons) == 1 else {})
        if not span.list(_INPUT) or (span[_OUTPUT] and not outputs):
            raise ValueError("its messages are not whole JSON: the exporter may have cut them")
        found = exchange(span.list(_INPUT), [[ended(reply, ending)] for reply in outputs])
        texts = [as_text(Fields(part)["content"]) for part in span.list(_SYSTEM)]
        found |= {"system": "\n".join(texts) or span[_SYSTEM], "tools": span[_TOOLS]}
        if span is not fields:
            fields.take("attributes")
            found["attributes"] = span.rest()
        return {name: value for name, value in found.items() if value or name == "responses"}

    def message(self, given: dict[str, Any], notes: Notes) -> list[LogMessage] | None:
        if "content" in given or not kinds_in(given.get("parts")) - {"None"}:
            return None
        return assembled(given, map(_part, map(Fields, given["parts"])))


def spans_in(row: Row) -> Iterator[Row]:
    """The spans of an OTLP batch that hold messages, or any other row as it is."""
    if "resourceSpans" not in row.values:
        yield row
        return
    resources = map(Fields, Fields(row.values).list("resourceSpans"))
    scopes = (Fields(scope) for resource in resources for scope in resource.list("scopeSpans"))
    for number, span in enumerate((s for scope in scopes for s in scope.list("spans")), start=1):
        if _attributes(Fields(span))[_INPUT]:
            yield replace(row, place=f"{row.place}, span {number}", values=span, notes=[])


def _attributes(span: Fields) -> Fields:
    pairs = span.list("attributes")
    return Fields(_plain({"kvlistValue": {"values": pairs}}) if pairs else span["attributes"])


def _plain(typed: Any) -> Any:
    """OTLP wraps each value in an object that names its type."""
    fields = Fields(typed)
    if fields["kvlistValue"] is not None:
        pairs = map(Fields, Fields(fields["kvlistValue"]).list("values"))
        return {str(pair["key"]): _plain(pair["value"]) for pair in pairs}
    if fields["arrayValue"] is not None:
        return list(map(_plain, Fields(fields["arrayValue"]).list("values")))
    if fields["intValue"] is not None:
        return int(str(fields["intValue"]))
    return next(iter(fields.rest().values()), None)


def _part(part: Fields) -> Part:
    match part["type"]:
        case "text":
            return Text(part["content"])
        case "reasoning":
            return Thought(part["content"])
        case "tool_call":
            return Call(part["id"], part["name"], part["arguments"])
        case "tool_call_response":
            return Result(part["id"], as_text(part["response"]) or as_text(part["result"]))
    raise unreadable(part["type"])
