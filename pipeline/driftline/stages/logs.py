"""The tasks and sample stages of a recipe that imports its trajectories. They load no model."""

from collections import Counter
from collections.abc import Iterator, Sequence

from driftline.errors import DriftlineError
from driftline.hashing import digest, seed_from
from driftline.logs import Log, as_message, turn_places
from driftline.records import IMPORTED, Task, Trajectory, Turn
from driftline.sources.imports import Imported, load_logs
from driftline.sources.log_columns import LogsSpec
from driftline.sources.rows import Sieve
from driftline.stages import Context
from driftline.store.artifacts import Draft
from driftline.store.jobs import Job
from driftline.store.lookups import Lookups
from driftline.store.rows import log_row, read_logs, task_tables, trajectory_tables

_TRAJECTORIES_PER_SHARD = 256


def tasks_job(spec: LogsSpec, lookups: Lookups) -> Job:
    contents = spec.contents(lookups)

    def build(draft: Draft) -> None:
        sieve = Sieve("trajectories", spec.skip_bad_rows)
        imported = load_logs(spec, lookups, sieve)
        if spec.contents(lookups) != contents:  # the key would stand for other rows
            raise DriftlineError("A log file changed while it was being read. Run again.")
        draft.write_shard(0, task_tables([task for task, _ in imported.groups]))
        for index, logs in enumerate(_shards(imported.groups)):
            draft.write_shard(index, {"logs": list(map(log_row, logs))})
        _account(imported, draft)
        draft.write_dropped("tasks", sieve.report(draft))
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


def _shards(groups: Sequence[tuple[Task, list[Log]]]) -> Iterator[list[Log]]:
    shard: list[Log] = []
    for _, logs in groups:
        if len(shard) >= _TRAJECTORIES_PER_SHARD:
            yield shard
            shard = []
        shard += logs
    yield shard


def _account(imported: Imported, draft: Draft) -> None:
    tasks = [task for task, _ in imported.groups]
    logs = [log for _, group in imported.groups for log in group]
    splits = Counter(task.split for task in tasks)
    draft.counts |= {"rows": imported.rows}
    draft.counts |= {split: splits[split] for split in ("train", "validation", "holdout")}
    draft.counts |= {
        "logs": len(logs),
        "given_rewards": sum(log.reward is not None for log in logs),
        "given_pairs": sum(log.rejected_id is not None for log in logs),
        "given_labels": sum(log.label is not None for log in logs),
        "given_answers": sum(bool(task.answer) for task in tasks),
    }
    messages = {log.trajectory_id: log.messages for log in logs}
    if equal := sum(messages.get(log.rejected_id or "") == log.messages for log in logs):
        draft.warn(f"{equal} given pair(s) have equal sides. They are kept, and teach nothing.")


def _trajectory(log: Log) -> Trajectory:
    """Its turns have no token ids until a policy's template gives them some."""
    messages = list(map(as_message, log.messages))
    roles = [*(message["role"] for message in messages), None]
    seed = seed_from(messages)  # pairs are drawn by it, and it tells equal dialogues
    turns = []
    for number, place in enumerate(turn_places(log.messages), start=1):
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
