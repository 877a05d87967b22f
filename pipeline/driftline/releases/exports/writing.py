"""Writing a recipe's finished tables to a file in another tool's format."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from driftline.core import exact_json, progress
from driftline.core.errors import BadInputError, suggest
from driftline.core.records import ToolSchema
from driftline.executor.plan import Project
from driftline.releases.exports.dialogues import Dialogues
from driftline.releases.exports.formats import FORMATS, Fields, Format, Messages, shared_messages
from driftline.releases.exports.records import records_of
from driftline.stages import STAGES
from driftline.store.artifacts import Artifact
from driftline.store.files import atomic_write

_TABLES = ("trajectories", "advantages", "pairs", "labels", "groups")
_SPLITS = ("train", "validation", "holdout")


@dataclass(frozen=True)
class Export:
    path: Path
    table: str
    rows: dict[str, int]
    """By split."""

    def __str__(self) -> str:
        splits = ", ".join(f"{count:,} {split}" for split, count in self.rows.items())
        return f"{self.path}: {sum(self.rows.values()):,} {self.table} ({splits})"


def export(
    project: Project, path: Path, form: str, table: str | None, split: str | None, *, plain: bool
) -> Export:
    table = table or project.recipe.dataset.table
    for name, given, known in (
        ("format", form, FORMATS),
        ("table", table, _TABLES),
        ("split", split, _SPLITS),
    ):
        if given is not None and given not in known:
            raise BadInputError(f"There is no {name} named '{given}'. {suggest(given, known)}")
    if path.suffix not in (".jsonl", ".json"):
        raise BadInputError(f"{path}: an export is a .jsonl or a .json file. Rename it.")
    if path.exists():
        raise BadInputError(f"{path} already exists. Move or delete it first.")
    artifacts = project.data()
    if not any(artifact.shards(table) for artifact in artifacts.values()):
        stage = next(name for name in STAGES if table in STAGES[name].tables)
        raise BadInputError(
            f"There are no {table} yet. Run `driftline run --until {stage}`"
            f"{' with train.method=mkto' if table == 'labels' else ''}, or choose another --table."
        )
    records = records_of(table, artifacts, project.recipe.reward_scorer)
    records = records.filter(split=split) if split else records
    if records.is_empty():
        raise BadInputError(f"The {split} split has no {table}. Choose another, or leave it out.")
    writer = FORMATS[form]()
    rows = _Rows(project, artifacts, writer)
    _write(path, rows.of(table, records, plain=plain))
    for loss, count in (+writer.losses).items():
        progress.warn(f"To fit the {form} format, {count} {loss}.")
    return Export(path, table, {n: rows.by_split[n] for n in _SPLITS if n in rows.by_split})


class _Rows:
    def __init__(self, project: Project, artifacts: dict[str, Artifact], writer: Format) -> None:
        self._writer = writer
        self._dialogues = Dialogues(artifacts, project.recipe.sample.environment.tools())
        self.by_split: Counter[str] = Counter()

    def of(self, table: str, records: pl.DataFrame, *, plain: bool) -> Iterator[Fields]:
        for record in records.iter_rows(named=True):
            turn = record.get("turn")
            if table == "pairs":
                (chosen, tools), (rejected, _) = (
                    self._load(record[f"{s}_id"], turn) for s in ("chosen", "rejected")
                )
                if not shared_messages(chosen, rejected):
                    self._writer.losses["pair(s) whose sides share no prompt are left out"] += 1
                    continue
                self._writer.losses["tie(s) will look like preferences"] += not record["margin"]
                row = self._writer.pair(chosen, rejected, tools)
            else:
                record = {"id": record.pop("trajectory_id")} | record
                messages, tools = self._load(record["id"], turn)
                record["id"] += f"#{turn}" if turn else ""
                if table == "labels":
                    row = self._writer.labelled(messages, record.pop("desirable"), tools)
                else:
                    row = self._writer.dialogue(messages, tools)
            self.by_split[record["split"]] += 1
            yield row if plain else record | row

    def _load(self, name: str, turn: int | None) -> tuple[Messages, Sequence[ToolSchema]]:
        turns = self._dialogues.case(name).trajectory.turns
        cut_off = sum(one.cut_off for one in turns if turn in (None, one.turn))
        self._writer.losses["cut-off turn(s) will look finished to a trainer"] += cut_off
        return self._dialogues.load(name, turn)


def _write(path: Path, rows: Iterator[dict[str, Any]]) -> None:
    is_array = path.suffix == ".json"
    with atomic_write(path) as aside, aside.open("w", encoding="utf-8") as file:
        file.write("[" * is_array)
        for number, row in enumerate(rows):
            file.write(f"{',' * (is_array and number > 0)}{exact_json.dumps(row)}\n")
        file.write("]\n" * is_array)
