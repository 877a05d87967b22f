"""The tasks and sample stages of a recipe that imports its trajectories. They load no model."""

from collections import Counter
from collections.abc import Iterable, Iterator

from driftline.core.concurrency import batched
from driftline.core.errors import DriftlineError
from driftline.core.hashing import digest, seed_from
from driftline.core.logs import Log, as_message, in_call_order, turn_indices
from driftline.core.records import IMPORTED, Task, Trajectory, Turn
from driftline.sources.imports import import_logs
from driftline.sources.log_columns import LogsSpec
from driftline.sources.rows import RowValidator
from driftline.stages.shared.planning import Context
from driftline.store.artifacts import Draft, Rows
from driftline.store.jobs import Job
from driftline.store.lookups import Lookups
from driftline.store.rows import read_logs, task_tables, trajectory_tables

_TRAJECTORIES_PER_SHARD = 256
_TASKS_PER_SHARD = 16_384
_GIVEN = {"given_rewards": "reward", "given_pairs": "rejected_id", "given_labels": "label"}


def tasks_job(spec: LogsSpec, lookups: Lookups) -> Job:
    contents = spec.contents(lookups)

    def build(draft: Draft) -> None:
        validator = RowValidator("trajectories", spec.skip_bad_rows)
        with import_logs(spec, lookups, validator, draft.scratch / "logs.sqlite") as imported:
            if spec.contents(lookups) != contents:  # the stage's key would not match its rows
                raise DriftlineError("A log file changed while it was being read. Run again.")
            draft.counts["rows"] = imported.rows
            _write(imported.groups, draft)
        if equal := imported.equal_pairs:
            draft.warn(f"{equal} given pair(s) have equal sides. They are kept, and teach nothing.")
        draft.write_dropped("tasks", validator.report(draft))
        draft.count_dropped()

    return Job("tasks", 1, {"trajectories": contents}, build)


def sample_job(context: Context) -> Job:
    def build(draft: Draft) -> None:
        counts: Counter[str] = Counter()
        for index, shard in enumerate(context.inputs["tasks"].shards("logs")):
            trajectories = list(map(_trajectory, read_logs(shard)))
            groups = [(digest(one.task_id), [one]) for one in trajectories]
            draft.write_shard(index, trajectory_tables(groups, 1))
            turns = [turn for trajectory in trajectories for turn in trajectory.turns]
            counts.update(
                imported=len(trajectories),
                turns=len(turns),
                turns_cut_off=sum(turn.cut_off for turn in turns),
                turns_with_calls=sum(turn.tool_status is not None for turn in turns),
            )
        draft.counts |= counts

    return Job("sample", 1, {"imported": True}, build, context.inputs)


def _write(groups: Iterable[tuple[Task, Rows]], draft: Draft) -> None:
    counts: Counter[str] = Counter()

    def tasks() -> Iterator[Task]:
        """Yields the tasks, and writes each shard of their logs on the way."""
        for index, shard in enumerate(_shards(groups)):
            logs = [log for _, group in shard for log in group]
            draft.write_shard(index, {"logs": logs})
            counts["logs"] += len(logs)
            for name, column in _GIVEN.items():
                counts[name] += sum(log[column] is not None for log in logs)
            yield from (task for task, _ in shard)

    for index, some in enumerate(batched(tasks(), _TASKS_PER_SHARD)):
        draft.write_shard(index, task_tables(some))
        counts.update(task.split for task in some)
        counts["given_answers"] += sum(bool(task.answer) for task in some)
    names = ("train", "validation", "holdout", "logs", *_GIVEN, "given_answers")
    draft.counts |= {name: counts[name] for name in names}


def _shards(groups: Iterable[tuple[Task, Rows]]) -> Iterator[list[tuple[Task, Rows]]]:
    shard: list[tuple[Task, Rows]] = []
    size = 0
    for task, logs in groups:
        if size >= _TRAJECTORIES_PER_SHARD:
            yield shard
            shard, size = [], 0
        shard.append((task, logs))
        size += len(logs)
    yield shard


def _trajectory(log: Log) -> Trajectory:
    """A log as a trajectory. Its turns get token ids later, from a policy's chat template."""
    messages = list(map(as_message, in_call_order(log.messages)))
    roles = [*(message["role"] for message in messages), None]
    seed = seed_from(messages)  # used to draw pairs, and to recognise equal dialogues
    turns = []
    for number, place in enumerate(turn_indices(log.messages), start=1):
        given = log.messages[place]
        is_call = "tool_calls" in given or roles[place + 1] == "tool"
        turns.append(
            Turn(
                turn=number,
                text=messages[place]["content"],
                token_ids=[],
                logprobs=[],
                stop_reason="max_tokens" if given.get("finish_reason") == "length" else "stop",
                context_kept=0,
                context_added=[],
                seed=seed,
                tool_status="logged" if is_call else None,
            )
        )
    return Trajectory(log.trajectory_id, log.task_id, messages, turns, IMPORTED)
