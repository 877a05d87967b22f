"""Playing whole shards of tasks on one engine, here or in a replica."""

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
from driftline.models.samplers.base import Sampler
from driftline.rollouts.branching.base import Branching
from driftline.rollouts.dialogue import RolloutRunner, RolloutSpec
from driftline.store.lookups import Lookups


@dataclass(frozen=True)
class Rollouts:
    """How a policy is to be played. Equal identities give samples of one distribution."""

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
    async def started(self) -> AsyncIterator["ShardRunner"]:
        chat = Chat.load(self.policy)
        engine = await self.sampler.start(self.policy, chat.context_limit)
        try:
            async with self.spec.environment.started(self.lookups) as feedback_model:
                seeds = self.stream, self.round, self.origin
                yield ShardRunner(
                    RolloutRunner(self.spec, chat, engine, *seeds, feedback_model), self.branching
                )
        finally:
            await engine.close()

    @contextmanager
    def service(self, tasks_per_shard: float) -> Iterator[Service]:
        """The engine on an event loop of its own, to which any thread can hand a shard."""
        loop, held = asyncio.new_event_loop(), AsyncExitStack()
        threading.Thread(target=loop.run_forever, daemon=True).start()

        def run(coroutine: Any) -> Any:
            return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

        try:
            runner = run(held.enter_async_context(self.started()))
            yield Service(lambda tasks: run(runner.play(tasks)), runner.lanes(tasks_per_shard))
        finally:
            run(held.aclose())
            loop.call_soon_threadsafe(loop.stop)


@dataclass(frozen=True)
class SampledShard:
    groups: list[list[Trajectory]]
    verdicts: list[Verdict]
    """On the turns that the engine has played since the last shard."""
    engine: str
    stop_ids: list[int]
    context_limit: int
    policys_limit: int
    dialect: str

    @property
    def is_cramped(self) -> bool:
        return self.context_limit < self.policys_limit


class ShardRunner:
    def __init__(self, runner: RolloutRunner, branching: Branching | None) -> None:
        self._player, self._branching = runner, branching

    def lanes(self, tasks_per_shard: float) -> int:
        """Spare shards keep the engine full while the last trajectories of others finish."""
        per_shard = self._player.spec.per_task * tasks_per_shard
        return 2 * math.ceil(self._player.engine.concurrency / per_shard)

    async def play(
        self, tasks: Mapping[Task, int], count: Callable[[int], object] = lambda _: None
    ) -> SampledShard:
        """Starts each task so many times. `count` is told as those are done."""
        runner, chat = self._player, self._player.chat

        async def one(task: Task, sample: int) -> Trajectory:
            trajectory = await runner.play(task, sample)
            count(1)
            return trajectory

        async def group(task: Task) -> list[Trajectory]:
            if self._branching is None:
                return await together([one(task, i) for i in range(tasks[task])])
            grown = await self._branching.grow(runner, task, tasks[task])
            count(tasks[task])
            return grown

        groups = await together(map(group, tasks))
        verdicts, runner.verdicts = runner.verdicts, []
        engine, limits = type(runner.engine).__name__, (runner.context_limit, chat.context_limit)
        return SampledShard(
            groups, verdicts, engine, list(chat.stop_ids), *limits, str(chat.dialect)
        )
