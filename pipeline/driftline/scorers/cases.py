"""A scorer's input, the `Case`: a trajectory with its task and, if it was imported, its log."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import TypeVar

from driftline.core.logs import Log, LogMessage, opening_of, prompt_and_system, turn_indices
from driftline.core.records import (
    IMPORTED,
    LIMITS,
    Message,
    Split,
    Task,
    ToolSchema,
    Trajectory,
    Turn,
)
from driftline.models.tool_calls import split_calls
from driftline.store.artifacts import Artifact, shard_beside
from driftline.store.columns import read_columns
from driftline.store.rows import read_logs, read_trajectories, stream_tasks

T = TypeVar("T")


@dataclass(frozen=True)
class Case:
    task: Task
    trajectory: Trajectory
    log: Log | None = None
    """The log that the trajectory was imported from, or None if it was sampled."""

    @property
    def tools(self) -> Sequence[ToolSchema]:
        return self.log.tools if self.log else ()

    @property
    def is_unfinished(self) -> bool:
        """Whether a limit ended the trajectory. An episode may end on a call, like a checkout."""
        last, is_capped = self.trajectory.turns[-1], self.trajectory.end_reason in LIMITS
        is_waiting = last.tool_status == "not_run" or (last.tool_status is not None and is_capped)
        return last.cut_off or is_waiting

    @property
    def ends_on_a_call(self) -> bool:
        """Whether the environment ended the episode on a call, which is then its answer."""
        is_a_call = self.trajectory.turns[-1].tool_status is not None
        return is_a_call and not self.is_unfinished and self.trajectory.end_reason != IMPORTED

    @property
    def places(self) -> list[int]:
        """The index in `trajectory.messages` of each turn."""
        return turn_indices(self.log.messages) if self.log else self.trajectory.places

    def up_to(self, turn: Turn) -> list[Message]:
        """The dialogue that ends with this turn."""
        return self.trajectory.messages[: self.places[turn.turn - 1] + 1]

    def as_log_messages(self, *, has_tools: bool) -> list[LogMessage]:
        """The messages in OpenAI's format, with sampled calls moved from text to `tool_calls`."""
        if self.log:
            return self.log.messages
        messages: list[LogMessage] = list(map(dict, self.trajectory.messages))
        turns = dict(zip(self.places, self.trajectory.turns, strict=True))
        for place, message in enumerate(messages):
            if message["role"] == "assistant" and place not in turns:
                message["weight"] = 0
            if place in turns and turns[place].cut_off:
                message["finish_reason"] = "length"
            elif message["role"] == "assistant" and has_tools:
                text, calls = split_calls(message["content"])
                if calls:
                    message["tool_calls"] = [{"type": "function", "function": c} for c in calls]
                    message["content"] = text or None
        return messages


def grouped_by_task(cases: Iterable[Case]) -> dict[str, list[Case]]:
    groups: dict[str, list[Case]] = defaultdict(list)
    for case in cases:
        groups[case.task.task_id].append(case)
    return groups


def by_task(work: Callable[[list[Case]], Iterable[T]], cases: Sequence[Case]) -> list[T]:
    """Gives `work` the cases of each task together, and returns its results in their order."""
    results = {task_id: iter(work(group)) for task_id, group in grouped_by_task(cases).items()}
    return [next(results[case.task.task_id]) for case in cases]


@dataclass
class CaseReader:
    task_set: Artifact
    derived: Sequence[Artifact] = ()
    """Artifacts with further tasks, which a curriculum derived."""

    @classmethod
    def among(cls, artifacts: Iterable[Artifact]) -> "CaseReader":
        holders = sorted(
            (artifact for artifact in artifacts if artifact.has("tasks")),
            key=lambda artifact: artifact.manifest.stage != "tasks",
        )
        return cls(holders[0], holders[1:])

    @cached_property
    def tasks(self) -> dict[str, Task]:
        holders = (self.task_set, *self.derived)
        return {task.task_id: task for holder in holders for task in stream_tasks(holder)}

    def sampled(self, shard: Path) -> list[Case]:
        """Reads the cases of a shard of sampled `trajectories`."""
        return [Case(self.tasks[one.task_id], one) for one in read_trajectories(shard)]

    def of(self, shard: Path) -> list[Case]:
        """Reads the cases of a sampled or imported shard. Imported cases get their logs."""
        if not self.task_set.has("logs"):
            return self.sampled(shard)
        logs = read_logs(shard_beside(shard, "logs", self.task_set.path))
        return [
            Case(self._task_of(log), trajectory, log)
            for log, trajectory in zip(logs, read_trajectories(shard), strict=True)
        ]

    def distinct_tasks(self) -> Iterator[Task]:
        """Yields each task, and again for each log whose columns differ from the task's first."""
        if not self.task_set.has("logs"):
            yield from stream_tasks(self.task_set)
        for shard in self.task_set.shards("logs"):
            firsts: dict[str, Log] = {}
            for log in read_logs(shard):
                first = firsts.setdefault(log.task_id, log)
                if log is first or log.columns != first.columns:
                    yield self._task_of(log)

    def _task_of(self, log: Log) -> Task:
        split, answer = self.splits_and_answers[log.task_id]
        prompt, system = prompt_and_system(opening_of(log.messages))
        return Task(log.task_id, split, prompt, answer, system, log.columns)

    @cached_property
    def splits_and_answers(self) -> dict[str, tuple[Split, str]]:
        """Only the task fields that a log lacks, since there may be as many tasks as logs."""
        found: dict[str, tuple[Split, str]] = {}
        shared = cache(lambda split, answer: (split, answer))  # many tasks have the same
        for shard in self.task_set.shards("tasks"):
            names, splits, answers = read_columns(shard, "task_id", "split", "answer")
            found.update(zip(names, map(shared, splits, answers), strict=True))
        return found
