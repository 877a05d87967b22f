"""ms-swift: each call and each result is a message with a role of its own."""

from typing import Any

from driftline.core.logs import LogMessage
from driftline.sources.formats.base import JOINS_LAST, Format, Notes


class Swift(Format):
    def message(self, given: dict[str, Any], notes: Notes) -> list[LogMessage] | None:
        match str(given.get("role")).strip().lower():
            case "tool_call":  # ShareGPT's role for the same
                return [given | {"role": "function_call", JOINS_LAST: True}]
            case "tool_response":
                return [given | {"role": "tool"}]
        return None
