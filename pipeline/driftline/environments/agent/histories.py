"""Finds the earlier turn that an agent's request goes on from, so that its ids can be kept."""

from collections.abc import Sequence
from typing import Any

from driftline.core.logs import (
    LogMessage,
    as_message,
    calls_of,
    reasoning_and_content,
)
from driftline.core.records import Message, ToolSchema, reply_indices, without_reasoning
from driftline.environments import Context


class Histories:
    def __init__(self) -> None:
        self._turns: list[tuple[list[Any], Sequence[ToolSchema]]] = []
        """For each turn, the meaning of its request's messages and its reply, and its tools."""

    def add(
        self, messages: Sequence[LogMessage], tools: Sequence[ToolSchema], reply: LogMessage
    ) -> None:
        self._turns.append((list(map(_meaning, [*messages, reply])), tools))

    def next_context(
        self, messages: Sequence[LogMessage], tools: Sequence[ToolSchema]
    ) -> tuple[list[Message], Context | None]:
        """What follows a request's last reply, and its context unless it extends the last turn."""
        replies = reply_indices(messages)
        known = replies[-1] + 1 if replies else 0
        history, news = (list(map(_meaning, messages[:known])), tools), messages[known:]
        extended = (turn for turn, own in enumerate(self._turns, start=1) if own == history)
        turn = max(extended, default=0)
        if turn == len(self._turns):
            return list(map(as_message, news)), None
        said = [as_message(message) for message in news if message["role"] in ("user", "tool")]
        return said, Context(news if turn else messages, tools, turn)


def _meaning(message: LogMessage) -> Any:
    """What survives a client, which may drop reasoning, trim a reply and rewrite a call's JSON."""
    content = reasoning_and_content(message)[1]
    if message["role"] == "assistant":
        content = without_reasoning(content).strip()
    return message["role"], content, calls_of(message)
