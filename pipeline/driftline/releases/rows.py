"""A released data set's rows, in the columns of TRL's conversational formats."""

from functools import partial
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from driftline.core import exact_json
from driftline.releases.exports.dialogues import Dialogues
from driftline.releases.exports.formats import Fields, Trl
from driftline.store.artifacts import PARQUET
from driftline.store.schemas import SCHEMAS

_AT_ONCE = 2048
_PLAIN_MESSAGES = SCHEMAS["trajectories"].field("messages").type


class RowWriter:
    """Writes rows to Parquet. Messages are structs of role and content, or JSON if any has more."""

    def __init__(self, table: str, dialogues: Dialogues, *, has_turns: bool) -> None:
        self._table, self._dialogues = table, dialogues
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
        rows = list(map(self._fields, records.iter_rows(named=True)))
        batch = records.drop("desirable", strict=False).to_arrow()
        for name in rows[0]:
            if name != "tools" or not self._is_plain:
                batch = batch.append_column(name, self._column(name, [row[name] for row in rows]))
        return batch

    def _fields(self, record: dict[str, Any]) -> Fields:
        load = partial(self._dialogues.load, turn=record.get("turn"))
        if self._table == "pairs":
            (chosen, tools), (rejected, _) = load(record["chosen_id"]), load(record["rejected_id"])
            return Trl().pair(chosen, rejected, tools)
        messages, tools = load(record["trajectory_id"])
        if self._table == "labels":
            return Trl().labelled(messages, record["desirable"], tools)
        return Trl().dialogue(messages, tools)

    def _column(self, name: str, values: list[Any]) -> pa.Array:
        if name in ("label", "tools"):
            return pa.array(values, pa.bool_() if name == "label" else pa.string())
        if self._is_plain:
            return pa.array(values, _PLAIN_MESSAGES)
        texts = [list(map(exact_json.dumps, messages)) for messages in values]
        return pa.array(texts, pa.list_(pa.string())).cast(pa.list_(pa.json_()))
