"""Writing a recipe's finished tables to a file in another tool's format."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import polars as pl

from driftline.core import exact_json, progress
from driftline.core.errors import BadInputError, require_known
from driftline.core.records import NEW_CONTEXTS, SPLITS
from driftline.executor.plan import Project
from driftline.releases.exports.dialogues import (
    Dialogues,
    Fields,
    cut_off_turns,
    records_of,
    sides_of,
)
from driftline.releases.exports.formats import FORMATS, Format, shared_messages
from driftline.releases.exports.simple import as_json, simple_dialogues, simple_rows
from driftline.stages import STAGES
from driftline.store.files import atomic_write
from driftline.store.rows import has_table
from driftline.store.spans import in_spans

_TABLES = ("trajectories", "advantages", "pairs", "labels", "groups")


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
        require_known("split", split, SPLITS)
    if path.suffix not in (".jsonl", ".json"):
        raise BadInputError(f"{path}: an export is a .jsonl or a .json file. Rename it.")
    if path.exists():
        raise BadInputError(f"{path} already exists. Move or delete it first.")
    project.require_filtered("An export")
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
    cut_off = cut_off_turns(records, artifacts)
    writer.losses["cut-off turn(s) will look finished to a trainer"] += cut_off.height
    rewritten = sum(one.manifest.counts.get(NEW_CONTEXTS, 0) for one in artifacts.values())
    writer.losses["turn(s) sampled in a new context will follow their whole history"] += rewritten

    def lines() -> Iterator[pl.Series]:
        read = partial(simple_dialogues, dialogues, cut_off, writer)
        for some, simple in in_spans(records, sides_of(records.columns), dialogues.shards, read):
            members = simple_rows(some, simple, writer)
            others = members.is_null().arg_true()
            made = [
                _row(record, dialogues, writer) for record in some[others].iter_rows(named=True)
            ]
            members = members.scatter(others, pl.Series(made, dtype=pl.String))
            some, members = some.filter(members.is_not_null()), members.drop_nulls()
            written.update(dict(some["split"].value_counts().iter_rows()))
            if "margin" in some.columns:
                writer.losses["tie(s) will look like preferences"] += some.filter(margin=0).height
            parts = pl.concat_str(*([] if plain else _columns(some)), members, separator=", ")
            yield pl.select(pl.format("{{{}}}", parts)).to_series()

    _write(path, lines())
    for loss, count in (+writer.losses).items():
        progress.warn(f"To fit the {form} format, {count} {loss}.")
    return Export(path, table, {n: written[n] for n in SPLITS if n in written})


def _row(record: Fields, dialogues: Dialogues, writer: Format) -> str | None:
    """A record's messages as JSON without its braces, or None if it must be left out."""
    sides, tools = dialogues.of(record)
    if "chosen_id" in record and not shared_messages(*sides):
        writer.losses["pair(s) whose sides share no prompt are left out"] += 1
        return None
    return exact_json.dumps(writer.row(record, sides, tools))[1:-1]


def _columns(records: pl.DataFrame) -> Iterator[pl.Expr]:
    """The ids, scores and weights that are written before the messages, each as a JSON member."""
    if "chosen_id" not in records.columns:
        name = pl.concat_str("trajectory_id", "^turn$", separator="#", ignore_nulls=True)
        records = records.select(name.alias("id"), pl.exclude("trajectory_id", "desirable"))
    for column in records:
        yield pl.lit(f'"{column.name}": ') + as_json(column)


def _write(path: Path, batches: Iterator[pl.Series]) -> None:
    is_array, comma = path.suffix == ".json", b""
    with atomic_write(path) as aside, aside.open("wb") as file:
        file.write(b"[" * is_array)
        for lines in filter(len, batches):
            text = lines.str.join("\n," if is_array else "\n").cast(pl.Binary).item()
            file.writelines((comma, text, b"\n"))
            comma = b"," * is_array
        file.write(b"]\n" * is_array)
