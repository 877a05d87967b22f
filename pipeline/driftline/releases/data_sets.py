"""The files of a released data set: the stored tables, and rows that are ready for a trainer."""

import shutil
from collections.abc import Mapping
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from driftline.derive.statistics import lengths, spread, with_length_gaps
from driftline.errors import BadInputError
from driftline.exports.records import records_of, table_of
from driftline.plan import Project
from driftline.records import Message, Trajectory, shared_prefix
from driftline.store.artifacts import PARQUET, Artifact, Draft, shard_path
from driftline.store.rows import TrajectoryIndex, scan
from driftline.store.schemas import SCHEMAS

Artifacts = Mapping[str, Artifact]

_ROWS_AT_ONCE = 2048
_MESSAGES = SCHEMAS["trajectories"].field("messages").type


def spec(project: Project, inputs: Artifacts) -> dict[str, Any]:
    recipe = project.settled()
    method, tools = recipe.train.method, recipe.sample.environment.tools()
    return {
        "kind": "data",
        "rows": "weights" if method == "drift" else table_of(method),
        "scorer": recipe.reward_scorer,
        "passing": recipe.scorers[recipe.reward_scorer].passing,
        "tools": [] if recipe.trajectories else list(tools),
    }


def write(draft: Draft, spec: Mapping[str, Any], inputs: Artifacts) -> None:
    for table in SCHEMAS:
        shards = [shard for artifact in inputs.values() for shard in artifact.shards(table)]
        sizes = {shard: pq.read_metadata(shard).num_rows for shard in shards}
        for index, shard in enumerate(filter(sizes.get, shards)):  # `datasets` fails on empty ones
            (draft.path / table).mkdir(exist_ok=True)
            shutil.copyfile(shard, shard_path(draft.path, table, index))
            draft.counts[table] = sum(sizes.values())

    table = "trajectories" if spec["rows"] == "weights" else spec["rows"]
    records = records_of(table, inputs, spec["scorer"])
    if spec["rows"] == "weights":
        records = records.drop_nulls("weight") if "weight" in records.columns else records.clear()
    if records.filter(split="train").is_empty():
        raise BadInputError(
            "No row of the training split is left to release. The `dropped` table says why."
        )
    files, draft.details["rows"], trajectories = [], {}, TrajectoryIndex(inputs)
    for (split,), rows in sorted(
        records.partition_by("split", as_dict=True).items(), key=_training_first
    ):
        # `datasets` keys its cache by file names, and would confuse two stores' releases.
        name = f"data/{split}-{spec['contents'][:12]}.parquet"
        _write_rows(draft, name, table, rows.drop("split"), trajectories)
        files.append({"split": split, "path": name})
        draft.details["rows"][split] = rows.height
    tables = [{"config_name": n, "data_files": f"{n}/*.parquet"} for n in draft.counts]
    draft.details["configs"] = [{"config_name": "default", "data_files": files}, *tables]
    draft.details |= _statistics(records.filter(split="train"), inputs)


def _training_first(part: tuple[tuple[str], pl.DataFrame]) -> int:
    return ("train", "validation", "holdout").index(part[0][0])


def _write_rows(
    draft: Draft, name: str, table: str, records: pl.DataFrame, trajectories: TrajectoryIndex
) -> None:
    def batch(part: pl.DataFrame) -> pa.Table:
        dialogues = [_dialogue(table, row, trajectories) for row in part.iter_rows(named=True)]
        rows = part.rename({"desirable": "label"}, strict=False).to_arrow()
        for column in dialogues[0]:
            rows = rows.append_column(column, pa.array([d[column] for d in dialogues], _MESSAGES))
        return rows

    (draft.path / name).parent.mkdir(exist_ok=True)
    batches = map(batch, records.iter_slices(_ROWS_AT_ONCE))
    first = next(batches)
    with pq.ParquetWriter(draft.path / name, first.schema, **PARQUET) as writer:
        writer.write_table(first)
        for rows in batches:
            writer.write_table(rows)


def _dialogue(
    table: str, record: Mapping[str, Any], trajectories: TrajectoryIndex
) -> dict[str, list[Message]]:
    """In the columns of TRL's conversational formats."""
    if table == "pairs":
        chosen, rejected = (trajectories[record[f"{side}_id"]] for side in ("chosen", "rejected"))
        start = min(
            shared_prefix(chosen.messages, rejected.messages), _start(chosen), _start(rejected)
        )
        sides = {"chosen": chosen.messages[start:], "rejected": rejected.messages[start:]}
        return {"prompt": chosen.messages[:start]} | sides
    own = trajectories[record["trajectory_id"]]
    if table == "labels":
        return {"prompt": own.messages[: _start(own)], "completion": own.messages[_start(own) :]}
    return {"messages": own.messages}


def _start(trajectory: Trajectory) -> int:
    """Where its first turn is. Earlier replies are examples or history."""
    replies = [i for i, message in enumerate(trajectory.messages) if message["role"] == "assistant"]
    return replies[-len(trajectory.turns)]


def _statistics(records: pl.DataFrame, inputs: Artifacts) -> dict[str, Any]:
    unit, sizes = lengths(scan("turns", inputs))
    if "chosen_id" not in records.columns:
        rows = records.join(sizes, on="trajectory_id", maintain_order="left")
        names = {"weight": "weight", "total_return": "return", "reward": "score", "turns": "turns"}
        return {"spreads": _spreads(rows, names | {"length": f"{unit} in the replies"})}
    rows = with_length_gaps(records, sizes)
    names = {
        "margin": "margin",
        "chosen": f"{unit} of the chosen",
        "rejected": f"{unit} of the rejected",
    }
    longer = {"chosen": (rows["gap"] > 0).mean(), "rejected": (rows["gap"] < 0).mean()}
    return {"spreads": _spreads(rows, names), "longer_side": longer}


def _spreads(rows: pl.DataFrame, names: Mapping[str, str]) -> dict[str, dict[str, float]]:
    found = {name: spread(rows[column]) for column, name in names.items() if column in rows.columns}
    return {name: figures for name, figures in found.items() if figures}
