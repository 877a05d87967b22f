"""Loads stored trajectories as OpenAI-style messages, which every export starts from."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import count
from pathlib import Path

from driftline.core.logs import LogMessage
from driftline.core.records import ToolSchema
from driftline.scorers.cases import Case, CaseReader
from driftline.store.artifacts import Artifact
from driftline.store.rows import shards_by_trajectory


class Dialogues:
    """Several artifacts' trajectories by id. `tools` serve sampled ones: logs have their own."""

    def __init__(self, artifacts: Mapping[str, Artifact], tools: Sequence[ToolSchema]) -> None:
        self._shards, self._tools = shards_by_trajectory(artifacts), tools
        reader = CaseReader.among(artifacts.values())
        self._read = lru_cache(maxsize=8)(
            lambda shard: {case.trajectory.trajectory_id: case for case in reader.of(Path(shard))}
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self._shards)

    def case(self, name: str) -> Case:
        return self._read(self._shards[name])[name]

    def load(
        self, name: str, turn: int | None = None
    ) -> tuple[list[LogMessage], Sequence[ToolSchema]]:
        """Returns a trajectory's messages and tools.

        With `turn`, the dialogue ends at that turn, and the replies before it get weight 0.
        """
        case = self.case(name)
        tools = case.tools if case.log else self._tools
        messages = case.as_log_messages(has_tools=bool(tools))
        if turn:
            *history, reply = messages[: case.places[turn - 1] + 1]
            history = [m | {"weight": 0} if m["role"] == "assistant" else m for m in history]
            messages = [*history, reply]
        return messages, tools


def with_call_ids(messages: Sequence[LogMessage]) -> Iterator[LogMessage]:
    """Adds missing tool call ids. A tool output without one answers the oldest open call.

    An output that answers no call, such as a code block's, becomes a user message.
    """
    fresh = (f"call{number:05d}" for number in count())
    waiting: list[str] = []
    for message in messages:
        if message["role"] == "assistant":
            given = message.get("tool_calls", ())
            calls = [call if "id" in call else call | {"id": next(fresh)} for call in given]
            message = message | ({"tool_calls": calls} if calls else {})
            waiting = [call["id"] for call in calls]
        elif message["role"] == "tool" and "tool_call_id" not in message:
            message = message | ({"tool_call_id": waiting.pop(0)} if waiting else {"role": "user"})
        yield message
