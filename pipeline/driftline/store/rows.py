"""Converts tasks, logs and trajectories to the rows of stored tables, and back."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import polars as pl
import pyarrow.parquet as pq

from driftline.core import exact_json
from driftline.core.logs import Log
from driftline.core.records import (
    IMPORTED,
    Branch,
    Event,
    Piece,
    Split,
    Step,
    Task,
    TokenSequence,
    Trajectory,
    Turn,
    last_replies,
    mismatched_sequences,
    token_sequences,
    turn_alone,
)
from driftline.store.artifacts import (
    Artifact,
    Draft,
    Rows,
    shard_beside,
    shard_path,
    shards_in,
    shards_of,
)
from driftline.store.columns import read_columns
from driftline.store.schemas import OPTIONAL, SCHEMAS

_JSON_IN_LOGS = ("messages", "tools", "columns")
_IDENTITY = "driftline_identity"
"""The key under which `Task.identity` is stored among a task's columns."""
SPARSE = ("branches", "events", "steps")
"""Tables whose shard is not written when it would have no rows."""

T = TypeVar("T")


def scan_shards(folder: Path, table: str) -> pl.LazyFrame:
    """One table of a draft, as far as it has been written."""
    return pl.scan_parquet(shards_in(folder, table), glob=False)


def scan(table: str, artifacts: Mapping[str, Artifact]) -> pl.LazyFrame:
    """One table, from all of the artifacts that hold it."""
    shards = shards_of(table, artifacts.values())
    if table not in OPTIONAL:
        return pl.scan_parquet(shards, glob=False)
    schema = pl.DataFrame(SCHEMAS[table].empty_table()).schema
    return pl.scan_parquet(shards, glob=False, schema=schema, missing_columns="insert")


def whole_scores(artifacts: Mapping[str, Artifact]) -> pl.LazyFrame:
    """The scores of whole trajectories, without those of their turns."""
    return scan("scores", artifacts).filter(pl.col("turn").is_null())


def has_table(table: str, artifacts: Mapping[str, Artifact]) -> bool:
    return bool(shards_of(table, artifacts.values()))


def stream_tasks(artifact: Artifact, *splits: Split) -> Iterator[Task]:
    """The tasks of the given splits, or all of them, in their stored order."""
    for shards in zip(artifact.shards("tasks"), artifact.shards("task_columns"), strict=True):
        for row, more in zip(*map(read_rows, shards), strict=True):
            if not splits or row["split"] in splits:
                columns = exact_json.loads_own(more["columns"])
                yield Task(**row, identity=columns.pop(_IDENTITY, None), columns=columns)


def read_tasks(artifact: Artifact, *splits: Split) -> list[Task]:
    return list(stream_tasks(artifact, *splits))


def read_rows(shard: Path, columns: Sequence[str] | None = None) -> Rows:
    rows: Rows = pq.ParquetFile(shard).read(columns, use_threads=False).to_pylist()
    return rows


def task_tables(tasks: Sequence[Task]) -> dict[str, Rows]:
    def stored(task: Task) -> str:
        marked = {**task.columns, _IDENTITY: task.identity} if task.identity else task.columns
        return exact_json.dumps(marked)

    columns = [{"task_id": task.task_id, "columns": stored(task)} for task in tasks]
    return {"tasks": list(map(vars, tasks)), "task_columns": columns}


def log_row(log: Log) -> dict[str, Any]:
    return vars(log) | {name: exact_json.dumps(getattr(log, name)) for name in _JSON_IN_LOGS}


def as_log(row: Mapping[str, Any]) -> Log:
    return Log(**{**row} | {name: exact_json.loads_own(row[name]) for name in _JSON_IN_LOGS})


def read_logs(shard: Path) -> list[Log]:
    return list(map(as_log, read_rows(shard)))


def stream_logs(artifact: Artifact) -> Iterator[Log]:
    for shard in artifact.shards("logs"):
        yield from read_logs(shard)


def trajectory_tables(
    groups: Iterable[tuple[str, list[Trajectory]]], round_number: int
) -> dict[str, Rows]:
    """The rows of (group digest, group) pairs. The `SPARSE` tables come only if needed."""
    tables: dict[str, Rows] = {name: [] for name in (*SPARSE, "turns", "trajectories")}
    for group_digest, group in groups:
        for trajectory in group:
            extra = {"n_turns": len(trajectory.turns), "group_digest": group_digest}
            tables["trajectories"].append(vars(trajectory) | extra | {"round": round_number})
            owner = {"trajectory_id": trajectory.trajectory_id}
            tables["turns"] += [owner | vars(turn) for turn in trajectory.turns]
            tables["events"] += [owner | vars(event) for event in trajectory.events]
            tables["steps"] += [owner | vars(step) for step in trajectory.steps]
            tables["branches"] += [owner | vars(trajectory.branch)] if trajectory.branch else []
    return {name: rows for name, rows in tables.items() if rows or name not in SPARSE}


def write_groups(
    draft: Draft, index: int, groups: Iterable[tuple[str, list[Trajectory]]], round_number: int
) -> None:
    for table in ("trajectories", *SPARSE):  # a killed run may have left stale shards
        shard_path(draft.path, table, index).unlink(missing_ok=True)
    draft.write_shard(index, trajectory_tables(groups, round_number))


def read_groups(shard: Path) -> dict[str, list[Trajectory]]:
    """Reads a shard of `trajectories` with its turns, by group digest. A group shares a task."""
    turns = _records_by_trajectory(shard, "turns", Turn)
    events = _records_by_trajectory(shard, "events", Event)
    steps = _records_by_trajectory(shard, "steps", Step)
    branches = _records_by_trajectory(shard, "branches", Branch)
    groups: dict[str, list[Trajectory]] = defaultdict(list)
    for row in read_rows(shard):
        name = row["trajectory_id"]
        dialogue = row["messages"], _with_stored_messages(turns[name], row), row["end_reason"]
        marks = next(iter(branches[name]), None), tuple(events[name]), tuple(steps[name])
        groups[row["group_digest"]].append(Trajectory(name, row["task_id"], *dialogue, *marks))
    return dict(groups)


def _with_stored_messages(turns: list[Turn], trajectory: Mapping[str, Any]) -> list[Turn]:
    """Pairs sampled turns with the dialogue's last replies. Imported turns stay as they are."""
    if trajectory["end_reason"] == IMPORTED or not turns:
        return turns
    messages = trajectory["messages"]
    places = last_replies(messages, len(turns))
    return [turn.stored_as(messages[place]) for turn, place in zip(turns, places, strict=True)]


def _records_by_trajectory(shard: Path, table: str, record: Callable[..., T]) -> dict[str, list[T]]:
    """Reads another table's shard of the same number, and groups its rows by trajectory id."""
    file, found = shard_beside(shard, table), defaultdict[str, list[T]](list)
    for row in read_rows(file) if table not in SPARSE or file.exists() else ():
        owner = row.pop("trajectory_id")
        found[owner].append(record(**row))
    return found


def read_trajectories(shard: Path) -> list[Trajectory]:
    return [trajectory for group in read_groups(shard).values() for trajectory in group]


def read_without_ids(shard: Path) -> list[Trajectory]:
    """A shard's dialogues. Their turns only tell how they stopped, and hold no text or token."""
    turns = defaultdict[str, list[Turn]](list)
    for row in read_rows(shard_beside(shard, "turns"), ["trajectory_id", "turn", "stop_reason"]):
        bare = Turn.unsampled(turn=row["turn"], stop_reason=row["stop_reason"])
        turns[row["trajectory_id"]].append(bare)
    rows = read_rows(shard, ["trajectory_id", "task_id", "messages", "end_reason"])
    return [Trajectory(**row, turns=turns[row["trajectory_id"]]) for row in rows]


def stream_groups(artifact: Artifact) -> Iterator[list[Trajectory]]:
    for shard in artifact.shards("trajectories"):
        yield from read_groups(shard).values()


def shards_by_trajectory(shards: Iterable[Path]) -> dict[str, str]:
    """Each trajectory's shard, as text: Python's collector would keep scanning a dict of Paths."""
    return {
        name: shard
        for shard in map(str, shards)
        for name in read_columns(Path(shard), "trajectory_id")[0]
    }


class TrajectoryIndex:
    """The trajectories of several artifacts by id. Only the shards read last stay in memory."""

    def __init__(self, artifacts: Mapping[str, Artifact]) -> None:
        self._shards = shards_by_trajectory(shards_of("trajectories", artifacts.values()))
        self._read = lru_cache(maxsize=8)(
            lambda shard: {one.trajectory_id: one for one in read_trajectories(Path(shard))}
        )

    def __getitem__(self, name: str) -> Trajectory:
        return self._read(self._shards[name])[name]

    def sequences(self, piece: Piece) -> list[TokenSequence]:
        own = turn_alone(self[piece.trajectory_id].turns, piece.turn)
        if piece.partner_id is None or not own[0].token_ids:  # the template may refuse a log
            return token_sequences(own)
        other = turn_alone(self[piece.partner_id].turns, piece.partner_turn)
        return mismatched_sequences(own, other) if other[0].token_ids else token_sequences(other)
