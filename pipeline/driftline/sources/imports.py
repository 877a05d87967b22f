"""Imports logged dialogues: gives each an id, and groups them into tasks with splits.

A source may be larger than memory, so its rows are sorted in a temporary SQLite file. SQLite's
indexes find a repeated id or a conflicting answer at its row, where a bulk sort in DuckDB or Polars
would find it only after the whole source had been read.
"""

import pickle
import sqlite3
import unicodedata
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path
from sqlite3 import Connection

from driftline.core import exact_json
from driftline.core.errors import BadInputError
from driftline.core.hashing import digest
from driftline.core.logs import Log, as_message, turn_indices
from driftline.core.records import Task
from driftline.sources.log_columns import Columns, LogsSpec
from driftline.sources.log_formats import read_dialogues
from driftline.sources.messages import read_tools
from driftline.sources.rows import Row, RowValidator
from driftline.sources.splits import split_of
from driftline.sources.templates import as_text
from driftline.store.artifacts import Rows
from driftline.store.lookups import Lookups
from driftline.store.rows import as_log, log_row

# A place is pickled, since a file's name need not be valid text.
_TABLES = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA cache_size = -200000;
CREATE TABLE logs (id TEXT UNIQUE, task_id TEXT, place BLOB, row BLOB);
CREATE INDEX by_task ON logs (task_id, id);
CREATE TABLE copies (id TEXT PRIMARY KEY, n INTEGER);
CREATE TABLE answers (task_id TEXT PRIMARY KEY, answer TEXT, place BLOB);
"""


@dataclass(frozen=True)
class _ParsedRow:
    place: str
    task_id: str
    answer: str
    id: str
    is_id_derived: bool
    logs: dict[str, Log]


@dataclass(frozen=True)
class Imported:
    rows: int
    equal_pairs: int
    groups: Iterator[tuple[Task, Rows]]
    """Each task with its logs, sorted by id, so that the source's order changes nothing."""


@contextmanager
def import_logs(
    spec: LogsSpec, lookups: Lookups, validator: RowValidator, file: Path
) -> Iterator[Imported]:
    """Reads the whole source into `file`, which lasts until the block ends."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.unlink(missing_ok=True)  # a killed run may have left it
    try:
        with closing(sqlite3.connect(file)) as db:
            db.executescript(_TABLES)
            yield _load(spec, lookups, validator, db)
    except sqlite3.OperationalError as error:  # how SQLite reports a full disk
        raise OSError(f"{file}: {error}") from error
    finally:
        file.unlink(missing_ok=True)


def _load(spec: LogsSpec, lookups: Lookups, validator: RowValidator, db: Connection) -> Imported:
    source = islice(spec.source.rows(lookups, spec.known_columns()), spec.limit)
    rows = equal_pairs = 0
    for row in validator.apply(partial(_parse, spec), source):
        _insert_logs(row, db)
        if row.answer:
            _insert_answer(row, db)
        rows += 1
        if "chosen" in row.logs:
            equal_pairs += row.logs["chosen"].messages == row.logs["rejected"].messages
    if not rows:
        raise BadInputError("trajectories.source has no rows. Point it at a source of dialogues.")
    return Imported(rows + len(validator.skipped), equal_pairs, _groups(spec, db))


def _groups(spec: LogsSpec, db: Connection) -> Iterator[tuple[Task, Rows]]:
    stored = db.execute(
        "SELECT task_id, answer, row FROM logs LEFT JOIN answers USING (task_id) "
        "ORDER BY task_id, id"
    )
    for (task_id, answer), group in groupby(stored, itemgetter(0, 1)):
        logs = [pickle.loads(row) for _, _, row in group]
        split = split_of(task_id, spec.holdout, spec.validation)
        yield task_of(as_log(logs[0]), Task(task_id, split, "", answer or "")), logs


def task_of(log: Log, task: Task) -> Task:
    """The task with this dialogue's own prompt, which a simulated user words anew each time."""
    opening = [as_message(message) for message in log.messages[: turn_indices(log.messages)[0]]]
    prompt = next(m["content"] for m in reversed(opening) if m["role"] == "user")
    system = opening[0]["content"] if opening[0]["role"] == "system" else None
    return replace(task, prompt=prompt, system=system, columns=log.columns)


def _parse(spec: LogsSpec, row: Row) -> _ParsedRow:
    columns = Columns(spec, row)
    found = read_dialogues(columns)
    tools = read_tools(columns.value("tools"), row)
    answer = as_text(columns.value("answer")).strip()
    first = next(iter(found.values())).messages
    if not (task_id := columns.text("task_id")):
        opening = [as_message(message) for message in first[: turn_indices(first)[0]]]
        content = unicodedata.normalize("NFC", exact_json.dumps([opening, tools, answer]))
        task_id = digest(content)[:16]
    logs = {part: replace(log, task_id=task_id, tools=tools) for part, log in found.items()}
    row_id = given = columns.text("id")
    if not given:
        contents = [(list(map(as_message, log.messages)), log.reward) for log in logs.values()]
        row_id = f"{task_id}/{digest(contents)[:8]}"
    return _ParsedRow(row.place, task_id, answer, row_id, not given, logs)


def _insert_logs(row: _ParsedRow, db: Connection) -> None:
    stem = row.id
    if row.is_id_derived:  # equal rows derive the same id, so the later ones are numbered
        count = "INSERT INTO copies VALUES (?, 1) ON CONFLICT (id) DO UPDATE SET n = n + 1"
        db.execute(count, [stem])
        [copies] = db.execute("SELECT n FROM copies WHERE id = ?", [stem]).fetchone()
        stem = f"{stem}-{copies}" if copies > 1 else stem
    for part, log in row.logs.items():
        log_id = f"{stem}/{part}" if part else stem
        rejected_id = f"{stem}/rejected" if part == "chosen" else None
        record = log_row(log) | {"trajectory_id": log_id, "rejected_id": rejected_id}
        values = log_id, row.task_id, pickle.dumps(row.place), pickle.dumps(record)
        if not db.execute("INSERT OR IGNORE INTO logs VALUES (?, ?, ?, ?)", values).rowcount:
            [other] = db.execute("SELECT place FROM logs WHERE id = ?", [log_id]).fetchone()
            raise BadInputError(
                f"{row.place}: the id '{row.id}' also names another row ({pickle.loads(other)}). "
                "If that column names the task, give it to trajectories.task_id. Otherwise point "
                'trajectories.id at a unique column, or set it to "" to derive ids.'
            )


def _insert_answer(row: _ParsedRow, db: Connection) -> None:
    query = "SELECT answer, place FROM answers WHERE task_id = ?"
    if (first := db.execute(query, [row.task_id]).fetchone()) is None:
        values = row.task_id, row.answer, pickle.dumps(row.place)
        db.execute("INSERT INTO answers VALUES (?, ?, ?)", values)
    elif first[0] != row.answer:
        raise BadInputError(
            f"{row.place}: task '{row.task_id}' has the answer {row.answer[:60]!r} here and "
            f"{first[0][:60]!r} at {pickle.loads(first[1])}. Mend one, or set trajectories.answer "
            "or trajectories.task_id to another column."
        )
