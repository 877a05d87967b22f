"""SWE-agent's .traj files: the dialogue is in `history`, and `trajectory` only sums it up."""

from typing import Any

from driftline.core.logs import LogMessage
from driftline.sources.formats.base import Fields, Format, Notes


class SweAgent(Format):
    row_keys = ("history",)

    def row(self, fields: Fields, notes: Notes) -> dict[str, Any] | None:
        is_summed_up = any(Fields(step)["action"] is not None for step in fields.list("trajectory"))
        if not (is_summed_up and (history := fields.list("history"))):
            return None
        fields.take("history", "trajectory")
        return {"messages": history}

    def message(self, given: dict[str, Any], notes: Notes) -> list[LogMessage] | None:
        match given:
            case {"tool_call_ids": [only], **rest}:
                return [rest | {"tool_call_id": only}]
        return None
