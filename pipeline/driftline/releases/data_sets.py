"""The files of a released data set: the stored tables, and rows in TRL's conversational formats."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from driftline.core import exact_json
from driftline.core.errors import BadInputError
from driftline.core.records import SPLITS
from driftline.derive.statistics import lengths, longer_side, spread, with_length_gaps
from driftline.executor.plan import Project
from driftline.releases.exports.dialogues import Dialogues, records_of
from driftline.releases.exports.formats import Trl
from driftline.store.artifacts import PARQUET, Artifact, Draft, shards_of
from driftline.store.rows import scan
from driftline.store.schemas import SCHEMAS

Artifacts = Mapping[str, Artifact]

_AT_ONCE = 2048
_PLAIN_MESSAGES = SCHEMAS["trajectories"].field("messages").type


def spec(project: Project) -> dict[str, Any]:
    recipe = project.settled()
    tools = recipe.sample.environment.tools()
    return {
        "kind": "data",
        "rows": recipe.dataset.name,
        "scorer": recipe.reward_scorer,
        "passing": recipe.outcome_scorer.passing,
        "tools": [] if recipe.trajectories else list(tools),
        **({"mix": recipe.source_weights} if recipe.source_weights else {}),
    }


def write(draft: Draft, spec: Mapping[str, Any], inputs: Artifacts) -> None:
    for table in SCHEMAS:
        shards = shards_of(table, inputs.values())
        sizes = {shard: pq.read_metadata(shard).num_rows for shard in shards}
        for index, shard in enumerate(filter(sizes.get, shards)):  # `datasets` fails on empty ones
            draft.copy_shard(index, table, shard)
            draft.counts[table] = sum(sizes.values())

    table = "trajectories" if spec["rows"] == "weights" else spec["rows"]
    records = records_of(table, inputs, spec["scorer"])
    if spec["rows"] == "weights":
        records = records.drop_nulls("weight") if "weight" in records.columns else records.clear()
    if (training := records.filter(split="train")).is_empty():
        raise BadInputError(
            "No row of the training split is left to release. The `dropped` table says why."
        )
    files, draft.details["rows"] = [], {}
    writer = _RowWriter(Dialogues(inputs, spec["tools"]), has_turns="turn" in records.columns)
    for split in SPLITS:
        if (rows := records.filter(split=split)).height:
            # `datasets` keys its cache by file names, and would confuse two stores' releases.
            name = f"data/{split}-{spec['contents'][:12]}.parquet"
            writer.write(rows.drop("split"), draft.path / name)
            files.append({"split": split, "path": name})
            draft.details["rows"][split] = rows.height
    tables = [{"config_name": n, "data_files": f"{n}/*.parquet"} for n in draft.counts]
    draft.details["configs"] = [{"config_name": "default", "data_files": files}, *tables]
    draft.details |= _statistics(training, inputs)


class _RowWriter:
    """Writes rows to Parquet. Messages are structs of role and content, or JSON if any has more."""

    def __init__(self, dialogues: Dialogues, *, has_turns: bool) -> None:
        self._dialogues = dialogues
        self._is_plain = not has_turns and not any(
            tools or any(message.keys() & {"tool_calls", "weight"} for message in messages)
            for messages, tools in map(dialogues.load, dialogues)
        )

    def write(self, records: pl.DataFrame, file: Path) -> None:
        batches = map(self._batch, records.iter_slices(_AT_ONCE))
        first = next(batches)
        file.parent.mkdir(exist_ok=True)
        with pq.ParquetWriter(file, first.schema, **PARQUET) as writer:
            writer.write_table(first)
            for batch in batches:
                writer.write_table(batch)

    def _batch(self, records: pl.DataFrame) -> pa.Table:
        rows = [Trl().row(one, *self._dialogues.of(one)) for one in records.iter_rows(named=True)]
        batch = records.drop("desirable", strict=False).to_arrow()
        for name in rows[0]:
            if name != "tools" or not self._is_plain:
                batch = batch.append_column(name, self._column(name, [row[name] for row in rows]))
        return batch

    def _column(self, name: str, values: list[Any]) -> pa.Array:
        if name in ("label", "tools"):
            return pa.array(values, pa.bool_() if name == "label" else pa.string())
        if self._is_plain:
            return pa.array(values, _PLAIN_MESSAGES)
        texts = [list(map(exact_json.dumps, messages)) for messages in values]
        return pa.array(texts, pa.list_(pa.string())).cast(pa.list_(pa.json_()))


def _statistics(records: pl.DataFrame, inputs: Artifacts) -> dict[str, Any]:
    unit, sizes = lengths(scan("turns", inputs))
    if "chosen_id" not in records.columns:
        rows = records.join(sizes, on="trajectory_id", maintain_order="left")
        names = {"weight": "weight", "total_return": "return", "reward": "score", "turns": "turns"}
        if "turn" in records.columns:
            names = {"weight": "weight", "advantage": "advantage", "turn": "turn"}
        else:
            names["length"] = f"{unit} in the replies"
        return {"spreads": _spreads(rows, names)}
    rows = with_length_gaps(records, sizes)
    names = {
        "margin": "margin",
        "chosen": f"{unit} of the chosen",
        "rejected": f"{unit} of the rejected",
    }
    return {"spreads": _spreads(rows, names), "longer_side": longer_side(rows["gap"])}


def _spreads(rows: pl.DataFrame, names: Mapping[str, str]) -> dict[str, dict[str, float]]:
    found = {name: spread(rows[column]) for column, name in names.items() if column in rows.columns}
    return {name: figures for name, figures in found.items() if figures}
