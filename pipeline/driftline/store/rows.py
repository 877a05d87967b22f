"""Records to table rows and back."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow.parquet as pq

from driftline import exact_json
from driftline.logs import Log
from driftline.records import Split, Task, Trajectory, Turn
from driftline.store.artifacts import Artifact, Rows

_JSON_IN_LOGS = ("messages", "tools", "columns")


def scan_shards(folder: Path, table: str) -> pl.LazyFrame:
    """One table of a draft, as far as it has been written."""
    return pl.scan_parquet(sorted((folder / table).glob("*.parquet")), glob=False)


def scan(table: str, artifacts: Mapping[str, Artifact]) -> pl.LazyFrame:
    """One table, from all of the artifacts that hold it."""
    shards = [shard for artifact in artifacts.values() for shard in artifact.shards(table)]
    return pl.scan_parquet(shards, glob=False)


def stream_tasks(artifact: Artifact, *splits: Split) -> Iterator[Task]:
    """The tasks of the given splits, or all of them, in their stored order."""
    for shards in zip(artifact.shards("tasks"), artifact.shards("task_columns"), strict=True):
        for row, more in zip(*map(read_rows, shards), strict=True):
            if not splits or row["split"] in splits:
                yield Task(**row, columns=exact_json.loads_own(more["columns"]))


def read_tasks(artifact: Artifact, *splits: Split) -> list[Task]:
    return list(stream_tasks(artifact, *splits))


def read_rows(shard: Path) -> Rows:
    rows: Rows = pq.ParquetFile(shard).read(use_threads=False).to_pylist()
    return rows


def task_tables(tasks: Sequence[Task]) -> dict[str, Rows]:
    columns = [{"task_id": t.task_id, "columns": exact_json.dumps(t.columns)} for t in tasks]
    return {"tasks": list(map(vars, tasks)), "task_columns": columns}


def log_row(log: Log) -> dict[str, Any]:
    return vars(log) | {name: exact_json.dumps(getattr(log, name)) for name in _JSON_IN_LOGS}


def as_log(row: Mapping[str, Any]) -> Log:
    return Log(**{**row} | {name: exact_json.loads_own(row[name]) for name in _JSON_IN_LOGS})


def read_logs(shard: Path) -> list[Log]:
    return list(map(as_log, read_rows(shard)))


def trajectory_tables(
    groups: Iterable[tuple[str, list[Trajectory]]], round_number: int
) -> dict[str, Rows]:
    """The `turns` and `trajectories` rows of (group digest, group) pairs."""
    tables: dict[str, Rows] = {"turns": [], "trajectories": []}
    for group_digest, group in groups:
        for trajectory in group:
            extra = {"n_turns": len(trajectory.turns), "group_digest": group_digest}
            tables["trajectories"].append(vars(trajectory) | extra | {"round": round_number})
            owner = {"trajectory_id": trajectory.trajectory_id}
            tables["turns"] += [owner | vars(turn) for turn in trajectory.turns]
    return tables


def turns_shard(shard: Path) -> Path:
    """The shard of `turns` that belongs to a shard of `trajectories`."""
    return shard.parent.with_name("turns") / shard.name


def read_groups(shard: Path) -> dict[str, list[Trajectory]]:
    """One shard of `trajectories` with its turns, by group digest. A group is one task's."""
    turns: dict[str, list[Turn]] = defaultdict(list)
    for row in read_rows(turns_shard(shard)):
        owner = row.pop("trajectory_id")
        turns[owner].append(Turn(**row))
    groups: dict[str, list[Trajectory]] = defaultdict(list)
    for row in read_rows(shard):
        name = row["trajectory_id"]
        groups[row["group_digest"]].append(
            Trajectory(name, row["task_id"], row["messages"], turns[name], row["end_reason"])
        )
    return dict(groups)


def read_trajectories(shard: Path) -> list[Trajectory]:
    return [trajectory for group in read_groups(shard).values() for trajectory in group]


def stream_groups(artifact: Artifact) -> Iterator[list[Trajectory]]:
    for shard in artifact.shards("trajectories"):
        yield from read_groups(shard).values()


def shards_by_trajectory(artifacts: Mapping[str, Artifact]) -> dict[str, str]:
    """Paths as text, since Python's collector walks any other dict of this size again and again."""
    shards = (str(shard) for one in artifacts.values() for shard in one.shards("trajectories"))
    return {
        name: shard
        for shard in shards
        for name in pq.ParquetFile(shard).read(["trajectory_id"])["trajectory_id"].to_pylist()
    }


class TrajectoryIndex:
    """The trajectories of several artifacts by id. Only the shards read last stay in memory."""

    def __init__(self, artifacts: Mapping[str, Artifact]) -> None:
        self._shards = shards_by_trajectory(artifacts)
        self._read = lru_cache(maxsize=8)(
            lambda shard: {one.trajectory_id: one for one in read_trajectories(Path(shard))}
        )

    def __getitem__(self, name: str) -> Trajectory:
        return self._read(self._shards[name])[name]
