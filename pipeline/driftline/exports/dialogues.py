"""Any stored trajectory as messages in OpenAI's form, which every export starts from."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count

from driftline.logs import LogMessage
from driftline.models.tool_calls import read_calls, text_before_calls
from driftline.scorers.cases import Case


def messages_of(case: Case, *, has_tools: bool) -> list[LogMessage]:
    """Imported ones as they came. In sampled ones, calls move from the text to `tool_calls`."""
    if case.log:
        return case.log.messages
    messages: list[LogMessage] = list(map(dict, case.trajectory.messages))
    turns = dict(zip(case.places, case.trajectory.turns, strict=True))
    for place, message in enumerate(messages):
        if message["role"] == "assistant" and place not in turns:
            message["weight"] = 0
        if place in turns and turns[place].cut_off:
            message["finish_reason"] = "length"
        elif message["role"] == "assistant" and has_tools:
            with suppress(ValueError):  # a call that cannot be read stays the text that it was
                if calls := read_calls(message["content"]):
                    functions = ({"name": c.name, "arguments": c.arguments} for c in calls)
                    message["tool_calls"] = [{"type": "function", "function": f} for f in functions]
                    message["content"] = text_before_calls(message["content"]) or None
    return messages


def with_call_ids(messages: Sequence[LogMessage]) -> Iterator[LogMessage]:
    """Where ids are missing, an output answers the oldest open call.

    One that answers no call, such as a code block's, becomes a user message.
    """
    fresh = (f"call{number:05d}" for number in count())
    waiting: list[str] = []
    for message in messages:
        if message["role"] == "assistant":
            calls = [
                c if "id" in c else c | {"id": next(fresh)} for c in message.get("tool_calls", ())
            ]
            message, waiting = (
                message | ({"tool_calls": calls} if calls else {}),
                [c["id"] for c in calls],
            )
        elif message["role"] == "tool" and "tool_call_id" not in message:
            message = message | ({"tool_call_id": waiting.pop(0)} if waiting else {"role": "user"})
        yield message
