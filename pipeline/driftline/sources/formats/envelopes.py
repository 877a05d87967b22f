"""Rows that wrap a request and its response, as proxies, gateways and batch APIs write them."""

from typing import Any

from driftline.sources.formats.base import Fields, Format, Notes
from driftline.sources.formats.openai_responses import is_item

_PROMPTS = ("messages", "conversations", "contents", "prompt", "question", "instruction", "input")
_REQUESTS = ("request", "requestbody", "body", "params", "responsescreateparams")
_RESPONSES = ("response", "responsebody", "result")
_OWN = ("id", "created", "createdat", "usage", "usagemetadata", "object")
"""A response's fields that say nothing of its dialogue. Its id would hide that of the row."""


class Envelopes(Format):
    row_keys = (*_REQUESTS, *_RESPONSES)

    def row(self, fields: Fields, notes: Notes) -> dict[str, Any] | None:
        found: dict[str, Any] = {}
        has_a_prompt = any(fields[name] for name in _PROMPTS)
        # The request comes last, and so wins where a response echoes it.
        for name in (*_RESPONSES, *(() if has_a_prompt else _REQUESTS)):
            outer = Fields(fields[name])
            for inner in (outer, Fields(outer["body"]), Fields(outer["message"])):
                if _is_request(inner) if name in _REQUESTS else _is_response(inner):
                    fields.take(name)
                    inner.take(*_OWN)
                    found |= inner.rest()
                    break
        own = Fields(fields.rest())
        # The envelope's status is that of the HTTP call.
        return {k: v for k, v in found.items() if k == "status" or own[k] is None} or None


def _is_request(fields: Fields) -> bool:
    return any(fields[name] for name in ("messages", "contents", "input"))


def _is_response(fields: Fields) -> bool:
    """Not true of a reply whose text happens to be JSON with such a key."""
    if any(Fields(Fields(one)["message"])["role"] for one in fields.list("choices")):
        return True
    if any(
        Fields(Fields(one)["content"])["parts"] or Fields(one)["finish_reason"]
        for one in fields.list("candidates")
    ):
        return True
    is_anthropic = fields["role"] == "assistant" and fields.has_any(["stopreason"])
    return is_anthropic or any(map(is_item, fields.list("output")))
