"""Writes a job's shards of trajectories, sampling only those that no earlier run has stored."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from statistics import fmean

from driftline.core import exact_json, progress
from driftline.core.concurrency import batched, together
from driftline.core.errors import DriftlineError
from driftline.core.failures import limit_failures
from driftline.core.hashing import digest, uniform_from
from driftline.core.records import OVERRIDDEN, Task
from driftline.distributed.pool import spread
from driftline.rollouts.dialogue import RolloutSpec
from driftline.rollouts.health import (
    count_trajectories,
    early_warnings,
    failures_in,
    require_working_environment,
    require_working_verifier,
)
from driftline.rollouts.shards import OnDone, Rollouts, SampledShard
from driftline.store.artifacts import Draft, shards_in
from driftline.store.reuse import Reusable
from driftline.store.rows import read_groups, write_groups


def in_sampling_order(tasks: Iterable[Task]) -> list[Task]:
    """Shuffles tasks by id, so that the first shard, or any slice, is typical of them all."""
    return sorted(tasks, key=lambda task: uniform_from("order", task.task_id))


def collect(
    rollouts: Rollouts,
    tasks: Sequence[Task],
    draft: Draft,
    *,
    watch: bool,
    counts: Mapping[str, int] | None = None,
) -> None:
    """Samples each task as often as `counts` says, or else `per_task` times, into `draft`.

    With `watch`, warns after the first shard if the samples are unlikely to teach anything.
    """
    wanted = ((task, (counts or {}).get(task.task_id, rollouts.spec.per_task)) for task in tasks)
    shards = batched(((task, count) for task, count in wanted if count), rollouts.tasks_per_shard)
    _Collector(rollouts, draft, watch).fill(list(map(dict, shards)))
    draft.counts |= count_trajectories(draft.path)
    causes, total = list(chain(*_failures(draft).values())), draft.counts.get("trajectories", 0)
    if summary := limit_failures("The environment", causes, total, rollouts.max_failure_rate):
        draft.warn(f"{summary} Their scores will be null. The `steps` table has each reason.")
    if watch and draft.counts.get(OVERRIDDEN):
        draft.warn(
            "The agent asks for sampling settings of its own, such as a temperature or a cap. The "
            "recipe's are used instead, or the sample would not be the reference's."
        )


def _failures(draft: Draft) -> dict[int, list[str]]:
    return {int(shard.stem): failures_in(shard) for shard in shards_in(draft.path, "steps")}


@dataclass(frozen=True)
class _Shard:
    index: int
    tasks: Mapping[Task, int]
    new: Mapping[Task, int]
    """The tasks of the shard that no earlier run has sampled."""


class _Collector:
    def __init__(self, rollouts: Rollouts, draft: Draft, watch: bool) -> None:
        self._rollouts = rollouts
        self._draft = draft
        self._watch = watch
        self._is_first = True
        self._to_retry = {index for index, causes in _failures(draft).items() if causes}
        folders = [*([draft.path] if self._to_retry else []), *draft.relatives]
        self._earlier = Reusable(folders, "trajectories", "group_digest", read_groups)

    def fill(self, shards: list[dict[Task, int]]) -> None:
        missing: list[_Shard] = []
        for index, tasks in enumerate(shards):
            is_stored = self._draft.has_shard(index, "turns", "trajectories")
            if not is_stored or index in self._to_retry:
                new = {t: n for t, n in tasks.items() if not self._earlier.get(self._name(t, n))}
                if new:
                    missing.append(_Shard(index, tasks, new))
                else:
                    self._write(_Shard(index, tasks, new))
        reused = sum(map(len, shards)) - sum(len(shard.new) for shard in missing)
        self._draft.counts["tasks_reused"] = reused
        if not missing:  # so no model is loaded
            return
        size = fmean(len(shard.new) for shard in missing)
        total = sum(sum(tasks.values()) for tasks in shards)
        done = total - sum(sum(shard.new.values()) for shard in missing)
        with progress.bar(self._rollouts.label, total, "traj", done) as bar:
            if replicas := self._rollouts.replicas:
                assert self._draft.service
                replicas = replace(replicas, gpus=max(replicas.gpus, self._rollouts.partner_gpus))
                items = {number: shard.new for number, shard in enumerate(missing)}
                results = spread(replicas, partial(self._draft.service, size), items)
                with closing(results):
                    for number, sampled in results:
                        self._store(missing[number], sampled)
                        bar.update(sum(items[number].values()))
            else:
                asyncio.run(self._sample_here(missing, size, bar.update))

    async def _sample_here(self, missing: list[_Shard], size: float, on_done: OnDone) -> None:
        waiting = iter(missing)
        async with self._rollouts.started() as runner:

            async def worker() -> None:
                for shard in waiting:
                    self._store(shard, await self._rollouts.play(runner, shard.new, on_done))

            await together([worker() for _ in range(self._rollouts.concurrency(runner, size))])

    def _store(self, shard: _Shard, sampled: SampledShard) -> None:
        require_working_verifier(sampled.groups, sampled.verdicts)
        self._write(shard, sampled)
        if self._is_first:
            self._is_first = False
            self._report(sampled)

    def _report(self, sampled: SampledShard) -> None:
        names = ("engine", "context_limit", "stop_ids")
        self._draft.details |= {name: getattr(sampled, name) for name in names}
        # The dialect describes every stored reply, and reused rows may be in another form.
        if not self._draft.counts["tasks_reused"]:
            self._draft.details["dialect"] = sampled.dialect
        if sampled.has_short_context:
            self._draft.warn(
                f"The sampler's context of {sampled.context_limit} tokens is below the policy's "
                f"{sampled.policy_limit}, and longer dialogues end there. To sample those again, "
                "give the server a longer context and set policy.max_context to it."
            )
        if self._watch:
            for warning in early_warnings(sampled.groups, sampled.verdicts, self._rollouts.spec):
                self._draft.warn(warning)

    def _name(self, task: Task, count: int) -> str:
        name = group_digest(task, self._rollouts.spec)
        if (branching := self._rollouts.branching) and (read := branching.columns_read(task)):
            name = digest(name, exact_json.dumps(read))
        return name if count == self._rollouts.spec.per_task else digest(name, count)

    def _write(self, shard: _Shard, sampled: SampledShard | None = None) -> None:
        """Stores a shard from its newly sampled groups and those of earlier runs."""
        new = dict(zip(shard.new, sampled.groups if sampled else (), strict=True))
        groups = []
        for task, count in shard.tasks.items():
            name = self._name(task, count)
            group = new.get(task) or self._earlier.get(name)
            if group is None:
                raise DriftlineError("An artifact was deleted while being reused. Run again.")
            # Renaming keeps a group from being reused if it was cut short, or a fault spoilt it.
            hit_limit = any(trajectory.end_reason == "context_limit" for trajectory in group)
            if hit_limit and sampled and sampled.has_short_context:
                name += "-cramped"
            if any(trajectory.failure for trajectory in group):
                name += "-failed"
            groups.append((name, group))
        require_working_environment([group for _, group in groups], self._rollouts.max_failure_rate)
        write_groups(self._draft, shard.index, groups, self._rollouts.round)


def group_digest(task: Task, spec: RolloutSpec) -> str:
    """The name under which a task's trajectories are stored, and found again by later runs."""
    read = exact_json.dumps(spec.environment_for(task).columns_read(task))
    return digest(task.task_id, task.system, task.prompt, task.answer, read)
