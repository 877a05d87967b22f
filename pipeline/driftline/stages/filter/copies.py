"""Copies tasks, samples and scores without the dropped trajectories, and without personal data.

A trajectory keeps one shard number in all tables. Shards that become empty are left out.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Collection
from functools import lru_cache, partial
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from driftline.core.processes import in_processes
from driftline.core.records import REDACTED
from driftline.derive.filters.redaction import Pseudonyms
from driftline.models.chat import Chat
from driftline.stages import UNFILTERED
from driftline.stages.filter import redacting
from driftline.stages.filter.redacting import Tables
from driftline.stages.shared.planning import Context
from driftline.store.artifacts import Draft, shard_path, shards_in
from driftline.store.columns import largest_size, read_columns
from driftline.store.files import write_text
from driftline.store.jobs import Job
from driftline.store.rows import SPARSE, scan_shards

_IDS = ("trajectory_id", "first_id", "second_id")
_PSEUDONYMOUS = {
    *(*_IDS, "task_id", "rejected_id", "parent_id", "winner_id", "id"),
    *("detail", "state_key", "failure"),
}
"""The columns that may hold personal data outside a dialogue. A score's answer is one too."""


def pseudonyms(context: Context) -> Callable[[str], str]:
    """Redacts an id. The salt differs between data sets, so their ids cannot be matched up."""
    if not context.recipe.filter.personal_data:
        return str
    salt = hashlib.blake2b(context.inputs["tasks"].shards("tasks")[0].read_bytes()).digest()
    return lru_cache(maxsize=4096)(Pseudonyms(salt).text)


def tasks_job(context: Context) -> Job:
    return _job(context, _copy_tasks)


def sample_job(context: Context) -> Job:
    policy, sampled_by = (
        context.given_policy,
        context.inputs[UNFILTERED].manifest.spec.get("sampled_by"),
    )
    spec: dict[str, object] = {"template": policy.identity()} if policy else {}
    if sampled_by and not context.recipe.filter.personal_data:  # or it is all tokenised anew
        spec["sampled_by"] = sampled_by
    return _job(context, _copy_sample, **spec)


def scores_job(context: Context) -> Job:
    def build(context: Context, draft: Draft) -> None:
        _Copier(context, draft).shards("scores", "comparisons")
        whole = scan_shards(draft.path, "scores").filter(pl.col("turn").is_null())
        draft.counts["scores"] = whole.select(pl.len()).collect().item()

    return _job(context, build, name=context.inputs[UNFILTERED].manifest.spec["name"])


def _job(context: Context, build: Callable[[Context, Draft], None], **spec: object) -> Job:
    spec["redacts"], holds_model = bool(context.recipe.filter.personal_data), "template" in spec
    return Job("filter", 1, spec, partial(build, context), context.inputs, holds_model=holds_model)


def _copy_tasks(context: Context, draft: Draft) -> None:
    copier, original = _Copier(context, draft), context.inputs[UNFILTERED]
    gone = pa.array(_emptied_tasks(context, copier.rename), pa.string())
    shards, named = original.shards("tasks"), redacting.Named()
    if original.has("logs"):
        named = _copy_logs(copier, draft)
        draft.counts["logs"] = context.inputs["choice"].manifest.counts["kept"]

    def copy(index: int) -> None:
        if not draft.has_shard(index, "tasks", "task_columns"):
            tables = copier.read(index, "tasks", "task_columns", "demonstrations", "dropped")
            for name in tables.keys() - {"dropped"}:
                tables[name] = _without(tables[name], ["task_id"], gone)
            draft.write_shard(
                index, redacting.in_tasks(tables, named) if copier.redacts else tables
            )

    for _ in in_processes(copy, range(len(shards)), largest_size(shards)):
        pass
    splits = scan_shards(draft.path, "tasks").group_by("split").len().collect()
    draft.counts |= dict(splits.sort("split").iter_rows())


def _copy_logs(copier: "_Copier", draft: Draft) -> redacting.Named:
    """Gives the values that a task's prompt may hold too, without a name to give them away."""

    def redact(tables: Tables, index: int) -> Tables:
        tables, named = redacting.in_logs(tables)
        if named:  # through a file, which outlives a fork and a kill
            write_text(draft.scratch / f"named-{index}.json", json.dumps(named))
        return tables

    copier.shards("logs", redact=redact)
    notes = (json.loads(note.read_bytes()) for note in draft.scratch.glob("named-*.json"))
    return {task: named for note in notes for task, named in note.items()}


def _emptied_tasks(context: Context, rename: Callable[[str], str]) -> list[str]:
    """The tasks all of whose trajectories are dropped. A task's are in one shard."""
    if "choice" not in context.inputs:
        return []
    emptied: list[str] = []
    lists = context.inputs["choice"].shards("dropped")
    for shard, listed in zip(context.inputs["sample"].shards("trajectories"), lists, strict=True):
        if dropped := set[str](*read_columns(listed, "id")):
            names, tasks = read_columns(shard, "trajectory_id", "task_id")
            kept = {task for n, task in zip(names, tasks, strict=True) if rename(n) not in dropped}
            emptied += map(rename, set(tasks) - kept)
    return emptied


def _copy_sample(context: Context, draft: Draft) -> None:
    logs, chat = context.inputs.get("logs"), context.given_policy and Chat.load(context.policy)

    def redact(tables: Tables, index: int) -> Tables:
        if chat:
            return redacting.in_sample(tables, chat)
        assert logs
        return redacting.as_in_logs(tables, shard_path(logs.path, "logs", index))

    copier = _Copier(context, draft, forks=not chat)  # a tokenizer's threads would not survive it
    copier.shards("trajectories", "turns", *SPARSE, redact=redact)
    if context.inputs[UNFILTERED].has("dropped"):
        draft.write_shard(0, copier.read(0, "dropped"))
    draft.counts["trajectories"] = context.inputs["choice"].manifest.counts["kept"]
    events: Counter[str] = Counter()
    for shard in shards_in(draft.path, "events"):
        for event, count in zip(*read_columns(shard, "event", "count"), strict=True):
            events[event] += count
    draft.counts |= events
    if chat and (changed := events[REDACTED]):
        draft.warn(
            f"Redaction changed {changed:,} sampled trajectories. From the first change on, their "
            "turns are no longer the policy's own samples, and have no log-probabilities. For a "
            "method that assumes such samples, set filter.personal_data=drop."
        )


class _Copier:
    def __init__(self, context: Context, draft: Draft, *, forks: bool = True) -> None:
        self._inputs, self._draft, self._forks = context.inputs, draft, forks
        self.redacts, self.rename = bool(context.recipe.filter.personal_data), pseudonyms(context)

    def shards(self, *names: str, redact: Callable[[Tables, int], Tables] | None = None) -> None:
        """Copies tables that go shard for shard with the sample. Only the first is never absent."""
        choice, originals = self._inputs["choice"], self._inputs[UNFILTERED].shards(names[0])
        empty = set(choice.manifest.details["empty_shards"])
        kept = [index for index in range(len(originals)) if index not in empty]

        def copy(new: int) -> None:
            if self._draft.has_shard(new, names[0]):
                return
            dropped = pq.ParquetFile(shard_path(choice.path, "dropped", kept[new])).read()["id"]
            read = self.read(kept[new], *names).items()
            tables = {name: _without(table, _IDS, dropped) for name, table in read}
            tables = redact(tables, new) if redact and self.redacts else tables
            first = tables.pop(names[0])  # written last, since it marks the shard as complete
            rest = {
                name: table for name, table in tables.items() if len(table) or name not in SPARSE
            }
            self._draft.write_shard(new, rest | {names[0]: first})

        numbers = range(len(kept))
        for _ in (
            in_processes(copy, numbers, largest_size(originals))
            if self._forks
            else map(copy, numbers)
        ):
            pass

    def read(self, index: int, *names: str) -> Tables:
        files = {name: shard_path(self._inputs[UNFILTERED].path, name, index) for name in names}
        return {name: self._table(name, file) for name, file in files.items() if file.exists()}

    def _table(self, name: str, file: Path) -> pa.Table:
        table = pq.ParquetFile(file).read(use_threads=False)
        columns = _PSEUDONYMOUS | ({"answer"} if name == "scores" else set())
        for column in columns.intersection(table.column_names) if self.redacts else ():
            renamed = [value and self.rename(value) for value in table[column].to_pylist()]
            place = table.column_names.index(column)
            table = table.set_column(place, column, pa.array(renamed, pa.string()))
        return table


def _without(table: pa.Table, columns: Collection[str], names: pa.Array) -> pa.Table:
    for column in (column for column in columns if column in table.column_names):
        table = table.filter(pc.invert(pc.is_in(table[column], names)))
    return table
