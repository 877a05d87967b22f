"""Rows of logs become trajectories with ids, grouped into tasks with splits."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from driftline import exact_json
from driftline.errors import BadInputError
from driftline.hashing import digest
from driftline.logs import Log, as_message, turn_places
from driftline.records import Task
from driftline.sources.log_columns import Columns, LogsSpec
from driftline.sources.log_formats import read_dialogues
from driftline.sources.messages import read_tools
from driftline.sources.rows import Row, Sieve
from driftline.sources.splits import split_of
from driftline.sources.templates import as_text
from driftline.store.lookups import Lookups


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
    groups: list[tuple[Task, list[Log]]]
    """In the order of their ids, so that the order of the source's rows changes nothing."""


def load_logs(spec: LogsSpec, lookups: Lookups, sieve: Sieve) -> Imported:
    source = islice(spec.source.rows(lookups, spec.wanted()), spec.limit)
    rows = list(sieve.apply(partial(_read, spec), source))
    if not rows:
        raise BadInputError("trajectories.source has no rows. Point it at a source of dialogues.")
    groups: dict[str, list[Log]] = defaultdict(list)
    for log in _with_ids(rows):
        groups[log.task_id].append(log)
    answers, tasks = _answers(rows), []
    for task_id, logs in sorted(groups.items()):
        logs.sort(key=lambda log: log.trajectory_id)
        split = split_of(task_id, spec.holdout, spec.validation)
        tasks.append((task_of(logs[0], Task(task_id, split, "", answers.get(task_id, ""))), logs))
    return Imported(len(rows) + len(sieve.skipped), tasks)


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
    opening = [as_message(message) for message in first[: turn_places(first)[0]]]
    asked = unicodedata.normalize("NFC", exact_json.dumps([opening, tools, answer]))
    task_id = columns.text("task_id") or digest(asked)[:16]
    logs = {
        part: Log("", task_id, one.messages, tools, one.reward, one.label, None, found.columns)
        for part, one in found.by_name.items()
    }
    contents = [(list(map(as_message, log.messages)), log.reward) for log in logs.values()]
    given = columns.text("id")
    name = given or f"{task_id}/{digest(contents)[:8]}"
    return _ReadRow(row.place, task_id, answer, name, bool(given), logs)


def _with_ids(rows: list[_ReadRow]) -> Iterator[Log]:
    owners: dict[str, _ReadRow] = {}
    copies: Counter[str] = Counter()
    for row in rows:
        copies[row.name] += 1
        is_copy = copies[row.name] > 1 and not row.is_named
        stem = f"{row.name}-{copies[row.name]}" if is_copy else row.name
        for part, log in row.logs.items():
            name = f"{stem}/{part}" if part else stem
            if (owner := owners.setdefault(name, row)) is not row:
                raise BadInputError(
                    f"{row.place}: the id '{row.name}' also names another row ({owner.place}). If "
                    "that column names the task, give it to trajectories.task_id. Otherwise point "
                    'trajectories.id at a unique column, or set it to "" to derive ids.'
                )
            rejected = f"{stem}/rejected" if part == "chosen" else None
            yield replace(log, trajectory_id=name, rejected_id=rejected)


def _answers(rows: list[_ReadRow]) -> dict[str, str]:
    firsts: dict[str, _ReadRow] = {}
    for row in (row for row in rows if row.answer):
        if (first := firsts.setdefault(row.task_id, row)).answer != row.answer:
            raise BadInputError(
                f"{row.place}: task '{row.task_id}' has the answer {row.answer[:60]!r} here and "
                f"{first.answer[:60]!r} at {first.place}. Mend one, or set trajectories.answer or "
                "trajectories.task_id to another column."
            )
    return {task_id: row.answer for task_id, row in firsts.items()}
