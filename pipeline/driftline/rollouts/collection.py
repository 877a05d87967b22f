"""Filling a draft with shards of trajectories, sampling only what no earlier run has."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from driftline.core import exact_json, progress
from driftline.core.concurrency import batched, together
from driftline.core.errors import DriftlineError
from driftline.core.hashing import digest, uniform_from
from driftline.core.records import Task, Trajectory
from driftline.distributed.placement import Replicas
from driftline.distributed.pool import spread
from driftline.rollouts.dialogue import RolloutSpec
from driftline.rollouts.health import count_trajectories, early_warnings, require_working_verifier
from driftline.rollouts.shards import Rollouts, SampledShard
from driftline.store.artifacts import Draft
from driftline.store.reuse import Reusable
from driftline.store.rows import read_groups, write_groups


def in_sampling_order(tasks: Iterable[Task]) -> list[Task]:
    """Mixed, so that the first shard, or any slice, speaks for the whole source."""
    return sorted(tasks, key=lambda task: uniform_from("order", task.task_id))


def collect(
    rollouts: Rollouts,
    tasks: Sequence[Task],
    draft: Draft,
    *,
    watch: bool,
    counts: Mapping[str, int] | None = None,
) -> None:
    """Starts each task as often as `counts` says, or else `per_task` times.

    With `watch`, it warns after the first shard.
    """
    wanted = ((task, (counts or {}).get(task.task_id, rollouts.spec.per_task)) for task in tasks)
    shards = batched(((task, count) for task, count in wanted if count), rollouts.tasks_per_shard)
    _Collector(rollouts, draft, watch).fill(list(map(dict, shards)))
    draft.counts |= count_trajectories(draft.path)


@dataclass(frozen=True)
class _Shard:
    index: int
    tasks: Mapping[Task, int]
    new: Mapping[Task, int]
    """Those of its tasks that no earlier run has sampled."""


class _Collector:
    def __init__(self, rollouts: Rollouts, draft: Draft, watch: bool) -> None:
        self._rollouts = rollouts
        self._draft = draft
        self._watching = watch
        self._is_first = True
        self._earlier = Reusable(draft.relatives, "trajectories", "group_digest", read_groups)

    def fill(self, shards: list[dict[Task, int]]) -> None:
        missing: list[_Shard] = []
        for index, tasks in enumerate(shards):
            if not self._draft.has_shard(index, "turns", "trajectories"):
                new = {t: n for t, n in tasks.items() if not self._earlier.get(self._name(t, n))}
                if new:
                    missing.append(_Shard(index, tasks, new))
                else:
                    self._write(_Shard(index, tasks, new), [])
        reused = sum(map(len, shards)) - sum(len(shard.new) for shard in missing)
        self._draft.counts["tasks_reused"] = reused
        if not missing:  # so no model is loaded
            return
        size = fmean(len(shard.new) for shard in missing)
        total = sum(sum(tasks.values()) for tasks in shards)
        done = total - sum(sum(shard.new.values()) for shard in missing)
        with progress.bar(self._rollouts.label, total, "traj", done) as bar:
            if replicas := self._rollouts.replicas:
                self._sample_on(replicas, missing, size, bar.update)
            else:
                asyncio.run(self._sample_here(missing, size, bar.update))

    async def _sample_here(
        self, missing: list[_Shard], size: float, count: Callable[[int], object]
    ) -> None:
        waiting = iter(missing)
        async with self._rollouts.started() as runner:

            async def lane() -> None:
                for shard in waiting:
                    self._take(shard, await runner.play(shard.new, count))

            await together([lane() for _ in range(runner.lanes(size))])

    def _sample_on(
        self, replicas: Replicas, missing: list[_Shard], size: float, count: Callable[[int], object]
    ) -> None:
        assert self._draft.service
        items = {number: shard.new for number, shard in enumerate(missing)}
        with closing(spread(replicas, partial(self._draft.service, size), items)) as results:
            for number, played in results:
                self._take(missing[number], played)
                count(sum(missing[number].new.values()))

    def _take(self, shard: _Shard, played: SampledShard) -> None:
        require_working_verifier(played.groups, played.verdicts)
        self._write(shard, played.groups, played.is_cramped)
        if self._is_first:
            self._is_first = False
            self._report(played)

    def _report(self, played: SampledShard) -> None:
        names = ("engine", "context_limit", "stop_ids")
        self._draft.details |= {name: getattr(played, name) for name in names}
        # It vouches for the form of every stored reply, which another run's rows may not have.
        if not self._draft.counts["tasks_reused"]:
            self._draft.details["dialect"] = played.dialect
        if played.is_cramped:
            self._draft.warn(
                f"The sampler's context of {played.context_limit} tokens is below the policy's "
                f"{played.policys_limit}, and longer dialogues end there. To sample those again, "
                "give the server a longer context and set policy.max_context to it."
            )
        if self._watching:
            for warning in early_warnings(played.groups, played.verdicts, self._rollouts.spec):
                self._draft.warn(warning)

    def _name(self, task: Task, count: int) -> str:
        name = group_digest(task, self._rollouts.spec)
        return name if count == self._rollouts.spec.per_task else digest(name, count)

    def _write(self, shard: _Shard, sampled: list[list[Trajectory]], cramped: bool = False) -> None:
        """`cramped` says that the engine's context is shorter than the policy's."""
        new = dict(zip(shard.new, sampled, strict=True))
        groups = []
        for task, count in shard.tasks.items():
            name = self._name(task, count)
            group = new.get(task) or self._earlier.get(name)
            if group is None:
                raise DriftlineError("An artifact was deleted while being reused. Run again.")
            # What the engine cut short is no sample of the policy, so no later run may find it.
            if cramped and any(trajectory.end_reason == "context_limit" for trajectory in group):
                name += "-cramped"
            groups.append((name, group))
        write_groups(self._draft, shard.index, groups, self._rollouts.round)


def group_digest(task: Task, spec: RolloutSpec) -> str:
    read = exact_json.dumps(spec.environment_for(task).columns_read(task))
    return digest(task.task_id, task.system, task.prompt, task.answer, read)
