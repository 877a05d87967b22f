"""Loads what every export starts from: a table's records, and their OpenAI-style messages."""

from collections.abc import Container, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import polars as pl

from driftline.core import exact_json
from driftline.core.logs import LogMessage, as_context, turn_indices
from driftline.core.records import Task, ToolSchema
from driftline.scorers.cases import Case
from driftline.store.artifacts import Artifact, shards_of
from driftline.store.rows import (
    has_table,
    read_rows,
    read_without_ids,
    scan,
    shards_by_trajectory,
    whole_scores,
)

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
            whole = whole_scores(artifacts).filter(scorer=scorer)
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


def sides_of(columns: Container[str]) -> list[str]:
    """The columns of a record that name trajectories: one, or a pair's chosen and rejected."""
    return [name for name in ("trajectory_id", "chosen_id", "rejected_id") if name in columns]


def cut_off_turns(records: pl.DataFrame, artifacts: Mapping[str, Artifact]) -> pl.DataFrame:
    """The `trajectory_id` of each cut-off turn, once for each record that trains it."""
    turns = scan("turns", artifacts).filter(pl.col("stop_reason") != "stop")
    cut_off = turns.select("trajectory_id", cut="turn").collect(engine="streaming")
    turn = pl.col("turn") if "turn" in records.columns else None
    sides = (records.select(trajectory_id=side, turn=turn) for side in sides_of(records.columns))
    found = pl.concat(sides).join(cut_off, on="trajectory_id")
    return found.filter(pl.col("turn").is_null() | (pl.col("turn") == pl.col("cut")))


class Dialogues:
    """Several artifacts' trajectories by id. `tools` serve sampled ones: logs have their own."""

    def __init__(self, artifacts: Mapping[str, Artifact], tools: Sequence[ToolSchema]) -> None:
        self.tools = tools
        self.are_logs = has_table("logs", artifacts)
        table = "logs" if self.are_logs else "trajectories"
        self.shards = shards_of(table, artifacts.values())
        """Those that hold the messages."""
        self._logs, self._sampled = lru_cache(8)(_logs_in), lru_cache(8)(_sampled_in)

    def __iter__(self) -> Iterator[str]:
        return iter(self._shard_of)

    def of(self, record: Fields) -> tuple[list[Messages], Sequence[ToolSchema]]:
        """The messages of each of a record's trajectories, and the tools of the first."""
        loaded = [self.load(record[side], record.get("turn")) for side in sides_of(record)]
        return [messages for messages, _ in loaded], loaded[0][1]

    def load(self, name: str, turn: int | None = None) -> tuple[Messages, Sequence[ToolSchema]]:
        """Returns a trajectory's messages and tools.

        With `turn`, the dialogue ends at that turn, and the replies before it get weight 0.
        """
        if self.are_logs:
            log = self._logs(self._shard_of[name])[name]
            messages, tools = (exact_json.loads_own(log[part]) for part in ("messages", "tools"))
        else:
            case, tools = self._sampled(self._shard_of[name])[name], self.tools
            messages = case.as_log_messages(has_tools=bool(tools))
        if turn:
            *history, reply = messages[: turn_indices(messages)[turn - 1] + 1]
            messages = [*as_context(history), reply]
        return messages, tools

    @cached_property
    def _shard_of(self) -> dict[str, str]:
        return shards_by_trajectory(self.shards)


def _logs_in(shard: str) -> dict[str, Fields]:
    rows = read_rows(Path(shard), ["trajectory_id", "messages", "tools"])
    return {row["trajectory_id"]: row for row in rows}


def _sampled_in(shard: str) -> dict[str, Case]:
    """The cases' tasks are blank, since the messages do not depend on them."""
    cases = (Case(Task(t.task_id, "train", "", ""), t) for t in read_without_ids(Path(shard)))
    return {case.trajectory.trajectory_id: case for case in cases}
