"""Samples whole shards of tasks on one engine, in this process or in a replica."""

import asyncio
import math
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

from driftline.core.concurrency import together
from driftline.core.records import Task, Trajectory, Verdict
from driftline.distributed.placement import Replicas, Service
from driftline.models.chat import Chat
from driftline.models.policy import Policy
from driftline.models.samplers import Sampler
from driftline.rollouts.branching import Branching
from driftline.rollouts.dialogue import RolloutRunner, RolloutSpec
from driftline.store.lookups import Lookups

OnDone = Callable[[int], object]
"""Is told how many rollouts have just ended."""


@dataclass(frozen=True)
class SampledShard:
    groups: list[list[Trajectory]]
    verdicts: list[Verdict]
    """The verdicts on all turns that the engine has sampled since the previous shard finished."""
    engine: str
    stop_ids: list[int]
    context_limit: int
    policy_limit: int
    dialect: str

    @property
    def has_short_context(self) -> bool:
        return self.context_limit < self.policy_limit


@dataclass(frozen=True)
class Rollouts:
    """The settings of a sampling job. Jobs with equal `identity()` sample one distribution."""

    label: str
    policy: Policy
    sampler: Sampler
    spec: RolloutSpec
    stream: tuple[object, ...]
    tasks_per_shard: int
    lookups: Lookups
    round: int = 1
    origin: str | None = None
    replicas: Replicas | None = None
    branching: Branching | None = None

    def identity(self) -> dict[str, Any]:
        return self.spec.contents(self.lookups) | {
            **({"branching": self.branching.identity()} if self.branching else {}),
            "options": self.spec.options(),
            "policy": self.policy.identity(),
            "sampler": self.sampler.identity(),
            "seed": list(self.stream),
            "round": self.round,
            "origin": self.origin,
        }

    @asynccontextmanager
    async def started(self) -> AsyncIterator[RolloutRunner]:
        chat = Chat.load(self.policy)
        engine = await self.sampler.start(self.policy, chat.context_limit)
        try:
            async with self.spec.environment.started(self.lookups) as feedback_model:
                seeds = self.stream, self.round, self.origin
                yield RolloutRunner(self.spec, chat, engine, *seeds, feedback_model)
        finally:
            await engine.close()

    @contextmanager
    def service(self, tasks_per_shard: float) -> Iterator[Service]:
        """Runs the engine on a background event loop, to which any thread can submit a shard."""
        loop, stack = asyncio.new_event_loop(), AsyncExitStack()
        threading.Thread(target=loop.run_forever, daemon=True).start()

        def run(coroutine: Any) -> Any:
            return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

        try:
            runner = run(stack.enter_async_context(self.started()))
            concurrency = self.concurrency(runner, tasks_per_shard)
            yield Service(lambda tasks: run(self.play(runner, tasks)), concurrency)
        finally:
            run(stack.aclose())
            loop.call_soon_threadsafe(loop.stop)

    def concurrency(self, runner: RolloutRunner, tasks_per_shard: float) -> int:
        """How many shards to run at once: twice what fills the engine, to cover stragglers."""
        return 2 * math.ceil(runner.engine.concurrency / (self.spec.per_task * tasks_per_shard))

    async def play(
        self, runner: RolloutRunner, tasks: Mapping[Task, int], on_done: OnDone = lambda _: None
    ) -> SampledShard:
        """Samples the given number of rollouts of each task."""

        async def rollout(task: Task, sample: int) -> Trajectory:
            trajectory = await runner.play(task, sample)
            on_done(1)
            return trajectory

        async def group(task: Task) -> list[Trajectory]:
            if self.branching is None:
                return await together([rollout(task, i) for i in range(tasks[task])])
            grown = await self.branching.grow(runner, task, tasks[task])
            on_done(tasks[task])
            return grown

        groups = await together(map(group, tasks))
        verdicts, runner.verdicts = runner.verdicts, []
        chat, engine = runner.chat, type(runner.engine).__name__
        limits = runner.context_limit, chat.context_limit
        return SampledShard(groups, verdicts, engine, [*chat.stop_ids], *limits, str(chat.dialect))
