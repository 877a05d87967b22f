"""Writing a recipe's finished tables to a file in another tool's format."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from driftline.core import exact_json, progress
from driftline.core.errors import BadInputError, require_known
from driftline.core.records import Split
from driftline.executor.plan import Project
from driftline.releases.exports.dialogues import Dialogues, Fields, records_of, trajectory_ids
from driftline.releases.exports.formats import FORMATS, Format, shared_messages
from driftline.stages import STAGES
from driftline.store.files import atomic_write
from driftline.store.rows import has_table

_TABLES = ("trajectories", "advantages", "pairs", "labels", "groups")
_SPLITS = get_args(Split)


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
    require_known("format", form, FORMATS)
    require_known("table", table, _TABLES)
    if split is not None:
        require_known("split", split, _SPLITS)
    if path.suffix not in (".jsonl", ".json"):
        raise BadInputError(f"{path}: an export is a .jsonl or a .json file. Rename it.")
    if path.exists():
        raise BadInputError(f"{path} already exists. Move or delete it first.")
    artifacts = project.data()
    if not has_table(table, artifacts):
        stage = next(name for name in STAGES if table in STAGES[name].tables)
        raise BadInputError(
            f"There are no {table} yet. Run `driftline run --until {stage}`"
            f"{' with train.method=mkto' if table == 'labels' else ''}, or choose another --table."
        )
    records = records_of(table, artifacts, project.recipe.reward_scorer)
    records = records.filter(split=split) if split else records
    if records.is_empty():
        raise BadInputError(f"The {split} split has no {table}. Choose another, or leave it out.")
    writer, written = FORMATS[form](), Counter[str]()
    dialogues = Dialogues(artifacts, project.recipe.sample.environment.tools())

    def rows() -> Iterator[Fields]:
        for record in records.iter_rows(named=True):
            if row := _row(record, dialogues, writer):
                written[record["split"]] += 1
                yield row if plain else _columns(record) | row

    _write(path, rows())
    for loss, count in (+writer.losses).items():
        progress.warn(f"To fit the {form} format, {count} {loss}.")
    return Export(path, table, {n: written[n] for n in _SPLITS if n in written})


def _row(record: Fields, dialogues: Dialogues, writer: Format) -> Fields | None:
    """Formats a record, and counts what is lost. Returns None if it must be left out."""
    turns = (t for name in trajectory_ids(record) for t in dialogues.case(name).trajectory.turns)
    cut_off = sum(one.cut_off for one in turns if record.get("turn") in (None, one.turn))
    writer.losses["cut-off turn(s) will look finished to a trainer"] += cut_off
    sides, tools = dialogues.of(record)
    if "chosen_id" in record:
        if not shared_messages(*sides):
            writer.losses["pair(s) whose sides share no prompt are left out"] += 1
            return None
        writer.losses["tie(s) will look like preferences"] += not record["margin"]
    return writer.row(record, sides, tools)


def _columns(record: Fields) -> Fields:
    """The ids, scores and weights that are written before the messages."""
    if "chosen_id" in record:
        return record
    name = record["trajectory_id"] + (f"#{record['turn']}" if record.get("turn") else "")
    others = {k: value for k, value in record.items() if k not in ("trajectory_id", "desirable")}
    return {"id": name} | others


def _write(path: Path, rows: Iterator[Fields]) -> None:
    is_array = path.suffix == ".json"
    with atomic_write(path) as aside, aside.open("w", encoding="utf-8") as file:
        file.write("[" * is_array)
        for number, row in enumerate(rows):
            file.write(f"{',' * (is_array and number > 0)}{exact_json.dumps(row)}\n")
        file.write("]\n" * is_array)
