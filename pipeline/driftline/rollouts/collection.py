"""Filling a draft with shards of trajectories, sampling only what no earlier run has."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from driftline import exact_json, progress
from driftline.concurrency import together
from driftline.errors import DriftlineError
from driftline.hashing import digest, uniform_from
from driftline.placement import Replicas
from driftline.records import Task, Trajectory
from driftline.replicas.pool import spread
from driftline.rollouts.dialogue import RolloutSpec
from driftline.rollouts.health import count_trajectories, early_warnings, require_working_verifier
from driftline.rollouts.shards import Played, Rollouts
from driftline.store.artifacts import Draft
from driftline.store.reuse import Reusable
from driftline.store.rows import read_groups, trajectory_tables


def in_sampling_order(tasks: Iterable[Task]) -> list[Task]:
    """Mixed, so that the first shard, or any slice, speaks for the whole source."""
    return sorted(tasks, key=lambda task: uniform_from("order", task.task_id))


def collect(rollouts: Rollouts, tasks: Sequence[Task], draft: Draft, *, watch: bool) -> None:
    """Samples `per_task` trajectories for each task. With `watch`, warns after the first shard."""
    size = rollouts.tasks_per_shard
    shards = [tasks[start : start + size] for start in range(0, len(tasks), size)]
    _Collector(rollouts, draft, watch).fill(shards)
    draft.counts |= count_trajectories(draft.path)


@dataclass(frozen=True)
class _Shard:
    index: int
    tasks: Sequence[Task]
    new: Sequence[Task]
    """Those of its tasks that no earlier run has sampled."""


class _Collector:
    def __init__(self, rollouts: Rollouts, draft: Draft, watch: bool) -> None:
        self._rollouts = rollouts
        self._draft = draft
        self._watching = watch
        self._is_first = True
        self._earlier = Reusable(draft.relatives, "trajectories", "group_digest", read_groups)

    def fill(self, shards: list[Sequence[Task]]) -> None:
        missing: list[_Shard] = []
        for index, tasks in enumerate(shards):
            if not self._draft.has_shard(index, "turns", "trajectories"):
                new = [task for task in tasks if self._earlier.get(self._name(task)) is None]
                if new:
                    missing.append(_Shard(index, tasks, new))
                else:
                    self._write(_Shard(index, tasks, new), [])
        total, per_task = sum(map(len, shards)), self._rollouts.spec.per_task
        reused = self._draft.counts["tasks_reused"] = total - sum(len(s.new) for s in missing)
        if not missing:  # so no model is loaded
            return
        size = fmean(len(shard.new) for shard in missing)
        with progress.bar(self._rollouts.label, total * per_task, "traj", reused * per_task) as bar:
            if replicas := self._rollouts.replicas:
                self._sample_on(replicas, missing, size, bar.update)
            else:
                asyncio.run(self._sample_here(missing, size, bar.update))

    async def _sample_here(
        self, missing: list[_Shard], size: float, count: Callable[[], object]
    ) -> None:
        waiting = iter(missing)
        async with self._rollouts.started() as player:

            async def lane() -> None:
                for shard in waiting:
                    self._take(shard, await player.play(shard.new, count))

            await together([lane() for _ in range(player.lanes(size))])

    def _sample_on(
        self, replicas: Replicas, missing: list[_Shard], size: float, count: Callable[[int], object]
    ) -> None:
        assert self._draft.service
        items = {number: shard.new for number, shard in enumerate(missing)}
        with closing(spread(replicas, partial(self._draft.service, size), items)) as results:
            for number, played in results:
                self._take(missing[number], played)
                count(sum(map(len, played.groups)))

    def _take(self, shard: _Shard, played: Played) -> None:
        require_working_verifier(played.groups, played.verdicts)
        self._write(shard, played.groups, played.is_cramped)
        if self._is_first:
            self._is_first = False
            self._report(played)

    def _report(self, played: Played) -> None:
        names = ("engine", "context_limit", "stop_ids")
        self._draft.details |= {name: getattr(played, name) for name in names}
        if played.is_cramped:
            self._draft.warn(
                f"The sampler's context of {played.context_limit} tokens is below the policy's "
                f"{played.policys_limit}, and longer dialogues end there. To sample those again, "
                "give the server a longer context and set policy.max_context to it."
            )
        if self._watching:
            for warning in early_warnings(played.groups, played.verdicts, self._rollouts.spec):
                self._draft.warn(warning)

    def _name(self, task: Task) -> str:
        return group_digest(task, self._rollouts.spec)

    def _write(self, shard: _Shard, sampled: list[list[Trajectory]], cramped: bool = False) -> None:
        """`cramped` says that the engine's context is shorter than the policy's."""
        new = dict(zip(shard.new, sampled, strict=True))
        groups = []
        for task in shard.tasks:
            name = self._name(task)
            group = new.get(task) or self._earlier.get(name)
            if group is None:
                raise DriftlineError("An artifact was deleted while being reused. Run again.")
            # What the engine cut short is no sample of the policy, so no later run may find it.
            if cramped and any(trajectory.end_reason == "context_limit" for trajectory in group):
                name += "-cramped"
            groups.append((name, group))
        self._draft.write_shard(shard.index, trajectory_tables(groups, self._rollouts.round))


def group_digest(task: Task, spec: RolloutSpec) -> str:
    read = exact_json.dumps(spec.environment.columns_read(task))
    return digest(task.task_id, task.system, task.prompt, task.answer, read)
