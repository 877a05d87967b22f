"""Filling a draft with shards of trajectories, sampling only what no earlier run has."""

import asyncio
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from driftline import exact_json, progress
from driftline.concurrency import together
from driftline.errors import DriftlineError
from driftline.hashing import digest, uniform_from
from driftline.models.chat import Chat
from driftline.models.policy import Policy
from driftline.records import Task, Trajectory
from driftline.rollouts.dialogue import Player, RolloutSpec
from driftline.rollouts.health import count_trajectories, early_warnings, require_working_verifier
from driftline.samplers.base import Engine, Sampler
from driftline.store.artifacts import Draft
from driftline.store.reuse import Reusable
from driftline.store.rows import read_groups, trajectory_tables


@dataclass(frozen=True)
class Rollouts:
    """How a policy is to be played. Equal identities give samples of one distribution."""

    label: str
    policy: Policy
    sampler: Sampler
    spec: RolloutSpec
    stream: tuple[object, ...]
    tasks_per_shard: int
    round: int = 1
    origin: str | None = None

    def identity(self) -> dict[str, Any]:
        return self.spec.identity() | {
            "options": self.spec.options(),
            "policy": self.policy.identity(),
            "sampler": self.sampler.identity(),
            "seed": list(self.stream),
            "round": self.round,
            "origin": self.origin,
        }


def in_sampling_order(tasks: Iterable[Task]) -> list[Task]:
    """Mixed, so that the first shard, or any slice, speaks for the whole source."""
    return sorted(tasks, key=lambda task: uniform_from("order", task.task_id))


def collect(rollouts: Rollouts, tasks: Sequence[Task], draft: Draft, *, watch: bool) -> None:
    """Samples `per_task` trajectories for each task. With `watch`, warns after the first shard."""
    size = rollouts.tasks_per_shard
    shards = [tasks[start : start + size] for start in range(0, len(tasks), size)]
    asyncio.run(_Collector(rollouts, draft, watch).fill(shards))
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
        self._earlier = Reusable(draft.relatives, "trajectories", "group_digest", read_groups)

    async def fill(self, shards: list[Sequence[Task]]) -> None:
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
        if missing:  # otherwise no model is loaded
            chat = Chat.load(self._rollouts.policy)
            engine = await self._rollouts.sampler.start(self._rollouts.policy, chat.context_limit)
            try:
                label = self._rollouts.label
                with progress.bar(label, total * per_task, "traj", reused * per_task) as bar:
                    await self._sample(missing, chat, engine, bar.update)
            finally:
                await engine.close()

    async def _sample(
        self,
        missing: list[_Shard],
        chat: Chat,
        engine: Engine,
        count_one: Callable[[], object],
    ) -> None:
        rollouts, spec = self._rollouts, self._rollouts.spec
        player = Player(spec, chat, engine, rollouts.stream, rollouts.round, rollouts.origin)
        self._draft.details |= {
            "engine": type(engine).__name__,
            "context_limit": player.context_limit,
            "stop_ids": list(chat.stop_ids),
        }
        if player.context_limit < chat.context_limit:
            self._draft.warn(
                f"The sampler's context of {player.context_limit} tokens is below the policy's "
                f"{chat.context_limit}, and longer dialogues end there. To sample those again, "
                "give the server a longer context and set policy.max_context to it."
            )
        waiting = iter(missing)

        async def play(task: Task, sample: int) -> Trajectory:
            trajectory = await player.play(task, sample)
            count_one()
            return trajectory

        async def group(task: Task) -> list[Trajectory]:
            return await together([play(task, i) for i in range(spec.per_task)])

        async def lane() -> None:
            for shard in waiting:
                groups = await together([group(task) for task in shard.new])
                require_working_verifier(groups, player.verdicts)
                self._write(shard, groups, player.context_limit < chat.context_limit)
                if self._watching:
                    self._watching = False
                    for warning in early_warnings(groups, player.verdicts, spec):
                        self._draft.warn(warning)
                player.verdicts.clear()

        # Spare shards keep the engine full while the last trajectories of others finish.
        per_shard = spec.per_task * sum(len(shard.new) for shard in missing) / len(missing)
        await together([lane() for _ in range(2 * math.ceil(engine.concurrency / per_shard))])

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
