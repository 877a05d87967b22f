"""Samples whole shards of tasks on one engine, in this process or in a replica."""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

from anyio.from_thread import start_blocking_portal

from driftline.core.concurrency import together
from driftline.core.overlap import batches_to_fill
from driftline.core.records import Task, Trajectory, Verdict
from driftline.distributed.placement import Replicas, Service
from driftline.environments.partners.base import partner_of
from driftline.models.chat import Chat
from driftline.models.policy import Policy
from driftline.models.samplers import Sampler
from driftline.rollouts.branching import Branching
from driftline.rollouts.dialogue import RolloutRunner, RolloutSpec
from driftline.rollouts.gpu_shares import Role, gpu_shares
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
    max_failure_rate: float = 1.0
    """The share of trajectories on which the environment may fail."""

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

    @property
    def partner_gpus(self) -> int:
        partner = partner_of(self.spec.environment)
        return partner.gpus if partner else 0

    def with_gpu_shares(self, shares: Mapping[Role, float]) -> Self:
        sampler, spec, environment = self.sampler, self.spec, self.spec.environment
        if "policy" in shares:
            sampler = sampler.with_gpu_share(shares["policy"])
        if "partner" in shares and (partner := partner_of(environment)):
            partner = partner.with_gpu_share(shares["partner"])
            environment = environment.model_copy(update={"partner": partner})
            spec = spec.model_copy(update={"environment": environment})
        return replace(self, sampler=sampler, spec=spec)

    @asynccontextmanager
    async def started(self) -> AsyncIterator[RolloutRunner]:
        chat = Chat.load(self.policy)
        shares = gpu_shares(self.sampler, self.spec.environment)
        placed = self.with_gpu_shares(shares) if len(shares) > 1 else self  # alone, it sizes itself
        engine = await placed.sampler.start(self.policy, chat.context_limit)
        teacher = self.branching.second_sampler if self.branching else None
        second = await teacher.start(self.policy, chat.context_limit) if teacher else None
        try:
            async with placed.spec.environment.started(self.lookups) as feedback_model:
                seeds = self.stream, self.round, self.origin
                more = feedback_model, bool(self.branching)
                with closing(RolloutRunner(self.spec, chat, engine, *seeds, *more)) as runner:
                    runner.second = runner.on(second) if second else None
                    yield runner
        finally:
            if second:
                await second.close()
            await engine.close()

    @contextmanager
    def service(self, tasks_per_shard: float) -> Iterator[Service]:
        """Runs the engine on a background event loop, to which any thread can submit a shard."""
        with (
            start_blocking_portal() as loop,
            loop.wrap_async_context_manager(self.started()) as runner,
        ):
            concurrency = self.concurrency(runner, tasks_per_shard)
            yield Service(lambda tasks: loop.call(self.play, runner, tasks), concurrency)

    def concurrency(self, runner: RolloutRunner, tasks_per_shard: float) -> int:
        """How many shards to run at once."""
        return batches_to_fill(runner.engine.concurrency, self.spec.per_task * tasks_per_shard)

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
        if runner.second:  # a teacher's say nothing of the policy
            runner.second.verdicts.clear()
        chat, engine = runner.chat, type(runner.engine).__name__
        limits = runner.context_limit, chat.context_limit
        return SampledShard(groups, verdicts, engine, [*chat.stop_ids], *limits, str(chat.dialect))
