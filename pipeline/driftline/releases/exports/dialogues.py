"""Loads what every export starts from: a table's records, and their OpenAI-style messages."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

import polars as pl

from driftline.core.logs import LogMessage
from driftline.core.records import ToolSchema
from driftline.scorers.cases import Case, CaseReader
from driftline.store.artifacts import Artifact
from driftline.store.rows import has_table, scan, shards_by_trajectory

Messages = list[LogMessage]
Fields = dict[str, Any]


def records_of(table: str, artifacts: Mapping[str, Artifact], scorer: str) -> pl.DataFrame:
    """One record for each row of `table`: its ids, scores and weights, without the messages."""
    rows = scan(table, artifacts)
    if table == "advantages":
        rows = rows.drop_nulls("weight").drop("history", "reason")
    if table == "trajectories":
        rows = rows.select("trajectory_id", "task_id")
        extras = []
        if has_table("logs", artifacts):
            extras.append(scan("logs", artifacts).select("trajectory_id", "reward"))
        if has_table("scores", artifacts):
            whole = scan("scores", artifacts).filter(pl.col("turn").is_null(), scorer=scorer)
            name = "score" if extras else "reward"  # a log keeps its own reward
            extras.append(whole.select("trajectory_id", pl.col("value").alias(name)))
        if has_table("weights", artifacts):
            extras.append(scan("weights", artifacts).drop("task_id"))
        for extra in extras:
            rows = rows.join(extra, on="trajectory_id", how="left", maintain_order="left")
    tasks = scan("tasks", artifacts).select("task_id", "split", pl.col("answer").replace("", None))
    joined = rows.join(tasks, on="task_id", maintain_order="left").collect()
    # An empty column would shadow another when it is read back.
    empty = (column.name for column in joined if column.null_count() == joined.height)
    return joined.drop("partner_id", "partner_turn", *empty, strict=False)


def trajectory_ids(record: Fields) -> list[str]:
    """The trajectories that a record refers to: one, or a pair's chosen and rejected."""
    return [
        record[name] for name in ("trajectory_id", "chosen_id", "rejected_id") if name in record
    ]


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

    def of(self, record: Fields) -> tuple[list[Messages], Sequence[ToolSchema]]:
        """The messages of each of a record's trajectories, and the tools of the first."""
        loaded = [self.load(name, record.get("turn")) for name in trajectory_ids(record)]
        return [messages for messages, _ in loaded], loaded[0][1]

    def load(self, name: str, turn: int | None = None) -> tuple[Messages, Sequence[ToolSchema]]:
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
