"""The tasks and sample stages of a recipe that imports its trajectories. They load no model.

Both write their shards on all cores, and keep those that a killed run has finished.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from driftline.core import exact_json
from driftline.core.errors import BadInputError, DriftlineError
from driftline.core.logs import opening_of, prompt_and_system
from driftline.core.processes import in_processes
from driftline.core.records import Split, by_split
from driftline.sources.imports import import_logs
from driftline.sources.log_columns import LogsSpec, trusted_among
from driftline.sources.log_index import LogIndex
from driftline.sources.log_tasks import moved_tasks
from driftline.sources.mix import Mix
from driftline.sources.splits import split_of
from driftline.stages.shared.gold import ALL_READABLE, Unreadable
from driftline.stages.shared.log_accounts import account
from driftline.stages.shared.log_tables import as_trajectories
from driftline.stages.shared.planning import Context
from driftline.store.artifacts import Artifact, Draft, shard_path
from driftline.store.columns import largest_size, read_columns, read_table
from driftline.store.jobs import Job, Store
from driftline.store.schemas import SCHEMAS

_TRAJECTORIES_PER_SHARD = 256
_TASKS_PER_SHARD = 16_384
_READERS = "readers"
"""Marks an import that reads every producer's replies, loss flags and cut-offs."""


def tasks_job(spec: LogsSpec | Mix, store: Store) -> Job:
    contents = spec.contents(store.lookups)

    def build(draft: Draft, unreadable: Unreadable = ALL_READABLE) -> None:
        try:
            imported = import_logs(spec.entries, store.lookups, draft.scratch, unreadable)
        except BadInputError as error:
            if not isinstance(error.__cause__, OSError):  # a disk's or a network's fault may pass
                draft.clear_scratch()  # a mended source has another key
            raise
        if spec.contents(store.lookups) != contents:  # the stage's key would not match its rows
            draft.clear_scratch()
            raise DriftlineError("A log file changed while it was being read. Run again.")
        skipped = sum(len(validator.skipped) for validator in imported.validators)
        draft.counts["rows"] = skipped + sum(part.good_rows for part in imported.summaries)
        splits = _Splits(spec.entries, imported.index)
        _write(splits, imported.index, draft)
        account(imported, list(spec.entries), len(splits.moved), unreadable, draft)
        draft.details[_READERS] = 2

    def is_wrong(done: Artifact) -> bool:
        """Version 0.1 lost some replies and flags, and let prompts leak. An import will tell."""
        with suppress(OSError), TemporaryDirectory(dir=done.path.parent, prefix=".") as folder:
            build(draft := Draft(Path(folder)))
            tables = [name for name in done.manifest.files if not name.startswith("dropped/")]
            return any(_differ(draft.path / name, done.path / name) for name in tables)
        return False

    return store.rekey_if_wrong(
        Job("tasks", 1, {"trajectories": contents}, build), _READERS, is_wrong
    )


def _differ(new: Path, old: Path) -> bool:
    return not (new.exists() and pq.ParquetFile(new).read().equals(pq.ParquetFile(old).read()))


class _Splits:
    """A task's split follows from the id that its rows give, unless that would leak its prompt."""

    def __init__(self, entries: Mapping[str, LogsSpec], index: LogIndex) -> None:
        self._entries = list(entries.items())
        trusted = trusted_among(entries.values())
        has_splits = any(one.holdout or one.validation for one in entries.values())
        self.moved = moved_tasks(index.logs, trusted, self._by_name) if has_splits else {}

    def of(self, tasks: pa.Table) -> list[Split]:
        rows = zip(
            *tasks.select(["source", "task_id", "given_id"]).to_pydict().values(), strict=True
        )
        return [self.moved.get(name) or self._by_name(n, given or name) for n, name, given in rows]

    def _by_name(self, source: int, name: str) -> Split:
        prefix, spec = self._entries[source]
        return split_of(name.removeprefix(prefix), spec.holdout, spec.validation)


def sample_job(context: Context) -> Job:
    def build(draft: Draft) -> None:
        shards = context.inputs["tasks"].shards("logs")

        def write(number: int) -> dict[str, int]:
            if draft.has_shard(number, "turns", "trajectories"):
                return _turn_counts(pq.ParquetFile(shard_path(draft.path, "turns", number)).read())
            logs = read_table(shards[number], "trajectory_id", "task_id", "messages")
            draft.write_shard(number, tables := as_trajectories(logs))
            return _turn_counts(tables["turns"])

        counts: Counter[str] = Counter()
        for found in in_processes(write, range(len(shards)), largest_size(shards)):
            counts.update(found)
        draft.counts |= counts

    return Job("sample", 1, {"imported": True}, build, context.inputs)


def _write(splits: _Splits, index: LogIndex, draft: Draft) -> None:
    rows = index.logs.drop("answer", "prompt", "is_conversation", "file").to_arrow()  # to fork with
    spans = list(_shards(index))
    largest = max(pc.sum(rows["size"][span]).as_py() for span in spans)
    logs = [partial(_write_logs, index, draft, n, rows[span]) for n, span in enumerate(spans)]
    starts = range(0, len(index.tasks), _TASKS_PER_SHARD)
    tasks = [partial(_write_tasks, splits, index, rows, draft, *one) for one in enumerate(starts)]
    writes = [logs[0], *tasks, *logs[1:]]  # the long ones early, so that all cores end together
    for _ in in_processes(lambda number: writes[number](), range(len(writes)), largest):
        pass
    counts: Counter[str] = Counter()
    for number in range(len(starts)):
        counts.update(*read_columns(shard_path(draft.path, "tasks", number), "split"))
    draft.counts |= by_split(counts)


def _shards(index: LogIndex) -> Iterator[slice]:
    """Each shard's logs. A task is never split."""
    start = 0
    for first in index.tasks["first"].to_pylist():
        if first - start >= _TRAJECTORIES_PER_SHARD:
            yield slice(start, first)
            start = first
    yield slice(start, len(index.logs))


def _write_logs(index: LogIndex, draft: Draft, number: int, logs: pa.Table) -> None:
    if draft.has_shard(number, "logs"):
        return
    messages, tools, columns, *_ = zip(*index.texts(logs), strict=True)
    short = logs.select(["trajectory_id", "task_id", "reward", "label", "rejected_id"]).to_pydict()
    table = _table("logs", **short, messages=messages, tools=tools, columns=columns)
    draft.write_shard(number, {"logs": table})


def _write_tasks(
    splits: _Splits, index: LogIndex, logs: pa.Table, draft: Draft, number: int, start: int
) -> None:
    if draft.has_shard(number, "tasks", "task_columns"):
        return
    tasks = index.tasks.slice(start, _TASKS_PER_SHARD)
    firsts = logs.take(tasks["first"])
    answered = logs.take(tasks["answered"].fill_null(tasks["first"]))
    names, openings, columns = firsts["task_id"].to_pylist(), [], []
    for texts in index.texts(firsts):
        messages = exact_json.loads_own(texts.messages.decode())
        openings.append(prompt_and_system(opening_of(messages)))
        columns.append(texts.columns)
    prompts, systems = zip(*openings, strict=True)
    table = _table(
        "tasks",
        task_id=names,
        split=splits.of(firsts),
        prompt=prompts,
        answer=[texts.answer for texts in index.texts(answered)],
        system=systems,
    )
    rest = _table("task_columns", task_id=names, columns=columns)
    draft.write_shard(number, {"tasks": table, "task_columns": rest})


def _turn_counts(turns: pa.Table) -> dict[str, int]:
    return {
        "imported": turns["turn"].to_pylist().count(1),
        "turns": len(turns),
        "turns_cut_off": turns["stop_reason"].to_pylist().count("max_tokens"),
        "turns_with_calls": len(turns) - turns["tool_status"].null_count,
    }


def _table(name: str, /, **columns: Any) -> pa.Table:
    return pa.table(columns, schema=SCHEMAS[name])
