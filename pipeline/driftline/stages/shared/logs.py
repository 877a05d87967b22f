"""The tasks and sample stages of a recipe that imports its trajectories. They load no model.

Both write their shards on all cores, and keep those that a killed run has finished.
"""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from driftline.core import exact_json
from driftline.core.errors import BadInputError, DriftlineError
from driftline.core.logs import opening_of, prompt_and_system
from driftline.core.processes import in_processes
from driftline.sources.imports import import_logs
from driftline.sources.log_columns import LogsSpec
from driftline.sources.log_index import LogIndex
from driftline.sources.rows import RowValidator
from driftline.sources.splits import split_of
from driftline.stages.shared.log_tables import as_trajectories
from driftline.stages.shared.planning import Context
from driftline.store.artifacts import Draft, shard_path
from driftline.store.columns import largest_size, read_columns, read_table
from driftline.store.jobs import Job
from driftline.store.lookups import Lookups
from driftline.store.schemas import SCHEMAS

_TRAJECTORIES_PER_SHARD = 256
_TASKS_PER_SHARD = 16_384
_GIVEN = {"given_rewards": "reward", "given_pairs": "rejected_id", "given_labels": "label"}


def tasks_job(spec: LogsSpec, lookups: Lookups) -> Job:
    contents = spec.contents(lookups)

    def build(draft: Draft) -> None:
        validator = RowValidator("trajectories", spec.skip_bad_rows)
        try:
            imported = import_logs(spec, lookups, validator, draft.scratch)
        except BadInputError as error:
            if not isinstance(error.__cause__, OSError):  # a disk's or a network's fault may pass
                draft.clear_scratch()  # a mended source has another key
            raise
        if spec.contents(lookups) != contents:  # the stage's key would not match its rows
            draft.clear_scratch()
            raise DriftlineError("A log file changed while it was being read. Run again.")
        draft.counts["rows"] = imported.rows
        _write(spec, imported.index, draft)
        if equal := imported.equal_pairs:
            draft.warn(f"{equal} given pair(s) have equal sides. They are kept, and teach nothing.")
        draft.write_dropped("tasks", validator.report(draft))
        draft.count_dropped()

    return Job("tasks", 1, {"trajectories": contents}, build)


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


def _write(spec: LogsSpec, index: LogIndex, draft: Draft) -> None:
    spans = list(_shards(index))
    largest = max(pc.sum(index.logs["size"][span]).as_py() for span in spans)
    logs = [partial(_write_logs, index, draft, *shard) for shard in enumerate(spans)]
    starts = range(0, len(index.tasks), _TASKS_PER_SHARD)
    tasks = [partial(_write_tasks, spec, index, draft, *shard) for shard in enumerate(starts)]
    writes = [logs[0], *tasks, *logs[1:]]  # the long ones early, so that all cores end together
    for _ in in_processes(lambda number: writes[number](), range(len(writes)), largest):
        pass
    splits: Counter[str] = Counter()
    for number in range(len(starts)):
        splits.update(*read_columns(shard_path(draft.path, "tasks", number), "split"))
    draft.counts |= {split: splits[split] for split in ("train", "validation", "holdout")}
    draft.counts["logs"] = len(index.logs)
    draft.counts |= {name: _present(index.logs[column]) for name, column in _GIVEN.items()}
    draft.counts["given_answers"] = _present(index.tasks["answered"])


def _shards(index: LogIndex) -> Iterator[slice]:
    """Each shard's logs. A task is never split."""
    start = 0
    for first in index.tasks["first"].to_pylist():
        if first - start >= _TRAJECTORIES_PER_SHARD:
            yield slice(start, first)
            start = first
    yield slice(start, len(index.logs))


def _write_logs(index: LogIndex, draft: Draft, number: int, span: slice) -> None:
    if draft.has_shard(number, "logs"):
        return
    logs = index.logs[span]
    messages, tools, columns, *_ = zip(*index.texts(logs), strict=True)
    short = logs.select(["trajectory_id", "task_id", "reward", "label", "rejected_id"]).to_pydict()
    table = _table("logs", **short, messages=messages, tools=tools, columns=columns)
    draft.write_shard(number, {"logs": table})


def _write_tasks(spec: LogsSpec, index: LogIndex, draft: Draft, number: int, start: int) -> None:
    if draft.has_shard(number, "tasks", "task_columns"):
        return
    tasks = index.tasks.slice(start, _TASKS_PER_SHARD)
    firsts = index.logs.take(tasks["first"])
    answered = index.logs.take(tasks["answered"].fill_null(tasks["first"]))
    names, openings, columns = firsts["task_id"].to_pylist(), [], []
    for texts in index.texts(firsts):
        messages = exact_json.loads_own(texts.messages.decode())
        openings.append(prompt_and_system(opening_of(messages)))
        columns.append(texts.columns)
    prompts, systems = zip(*openings, strict=True)
    table = _table(
        "tasks",
        task_id=names,
        split=[split_of(name, spec.holdout, spec.validation) for name in names],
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
        "turns_with_calls": _present(turns["tool_status"]),
    }


def _table(name: str, /, **columns: Any) -> pa.Table:
    return pa.table(columns, schema=SCHEMAS[name])


def _present(column: pa.ChunkedArray) -> int:
    return int(len(column) - column.null_count)
