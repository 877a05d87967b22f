"""Rows of logs become trajectories with ids, grouped into tasks with splits."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice
from operator import itemgetter

from driftline.core import exact_json
from driftline.core.errors import BadInputError
from driftline.core.hashing import digest
from driftline.core.logs import Log, as_message, turn_places
from driftline.core.records import Task
from driftline.sources.log_columns import Columns, LogsSpec
from driftline.sources.log_formats import read_dialogues
from driftline.sources.messages import read_tools
from driftline.sources.rows import Row, RowValidator
from driftline.sources.splits import split_of
from driftline.sources.spool import Spool
from driftline.sources.templates import as_text
from driftline.store.artifacts import Rows
from driftline.store.lookups import Lookups
from driftline.store.rows import as_log, log_row


@dataclass(frozen=True)
class _ReadRow:
    place: str
    task_id: str
    answer: str
    name: str
    is_named: bool
    """Whether `name` is the row's own id, or else was derived from its content."""
    logs: dict[str, Log]


@dataclass(frozen=True)
class Imported:
    rows: int
    equal_pairs: int
    groups: Iterator[tuple[Task, Rows]]
    """In the order of their ids, so that the order of the source's rows changes nothing."""


def load_logs(spec: LogsSpec, lookups: Lookups, validator: RowValidator, spool: Spool) -> Imported:
    source = islice(spec.source.rows(lookups, spec.wanted()), spec.limit)
    rows = equal_pairs = 0
    for row in validator.apply(partial(_read, spec), source):
        _add(row, spool)
        _note_answer(row, spool)
        rows += 1
        if "chosen" in row.logs:
            equal_pairs += row.logs["chosen"].messages == row.logs["rejected"].messages
    if not rows:
        raise BadInputError("trajectories.source has no rows. Point it at a source of dialogues.")
    return Imported(rows + len(validator.skipped), equal_pairs, _groups(spec, spool))


def _groups(spec: LogsSpec, spool: Spool) -> Iterator[tuple[Task, Rows]]:
    for task_id, group in groupby(spool.rows(), itemgetter("task_id")):
        logs, split = list(group), split_of(task_id, spec.holdout, spec.validation)
        answer, _ = spool.first_answer(task_id) or ("", "")
        yield task_of(as_log(logs[0]), Task(task_id, split, "", answer)), logs


def task_of(log: Log, task: Task) -> Task:
    """The task as this dialogue put it. A simulated user words it differently each time."""
    opening = [as_message(message) for message in log.messages[: turn_places(log.messages)[0]]]
    prompt = next(m["content"] for m in reversed(opening) if m["role"] == "user")
    system = opening[0]["content"] if opening[0]["role"] == "system" else None
    return replace(task, prompt=prompt, system=system, columns=log.columns)


def _read(spec: LogsSpec, row: Row) -> _ReadRow:
    columns = Columns(spec, row)
    found = read_dialogues(columns)
    tools = read_tools(columns.value("tools"), row)
    answer = as_text(columns.value("answer")).strip()
    first = next(iter(found.by_name.values())).messages
    if not (task_id := columns.text("task_id")):
        opening = [as_message(message) for message in first[: turn_places(first)[0]]]
        asked = unicodedata.normalize("NFC", exact_json.dumps([opening, tools, answer]))
        task_id = digest(asked)[:16]
    logs = {
        part: Log("", task_id, one.messages, tools, one.reward, one.label, None, found.columns)
        for part, one in found.by_name.items()
    }
    if not (name := (given := columns.text("id"))):
        contents = [(list(map(as_message, log.messages)), log.reward) for log in logs.values()]
        name = f"{task_id}/{digest(contents)[:8]}"
    return _ReadRow(row.place, task_id, answer, name, bool(given), logs)


def _add(row: _ReadRow, spool: Spool) -> None:
    copies = 1 if row.is_named else spool.count_copy(row.name)
    stem = f"{row.name}-{copies}" if copies > 1 else row.name
    for part, log in row.logs.items():
        ids = {
            "trajectory_id": f"{stem}/{part}" if part else stem,
            "rejected_id": f"{stem}/rejected" if part == "chosen" else None,
        }
        if other := spool.add(log_row(log) | ids, row.place):
            raise BadInputError(
                f"{row.place}: the id '{row.name}' also names another row ({other}). If "
                "that column names the task, give it to trajectories.task_id. Otherwise point "
                'trajectories.id at a unique column, or set it to "" to derive ids.'
            )


def _note_answer(row: _ReadRow, spool: Spool) -> None:
    if not row.answer:
        return
    if (first := spool.first_answer(row.task_id)) is None:
        spool.add_answer(row.task_id, row.answer, row.place)
    elif first[0] != row.answer:
        raise BadInputError(
            f"{row.place}: task '{row.task_id}' has the answer {row.answer[:60]!r} here and "
            f"{first[0][:60]!r} at {first[1]}. Mend one, or set trajectories.answer or "
            "trajectories.task_id to another column."
        )
