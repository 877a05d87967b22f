"""Sampling from a model while it is being trained, with one engine for all rounds."""

import asyncio
import time
from collections.abc import Mapping
from typing import Self

from driftline.core.concurrency import together
from driftline.core.records import Task
from driftline.models.chat import Chat
from driftline.models.policy import Policy
from driftline.models.samplers.base import Engine, Learner, Sampler
from driftline.rollouts.collection import group_digest
from driftline.rollouts.dialogue import RolloutRunner, RolloutSpec
from driftline.rollouts.health import early_warnings, require_working_verifier
from driftline.store.artifacts import Draft
from driftline.store.lookups import Lookups
from driftline.store.rows import write_groups


class LiveSampler:
    def __init__(
        self,
        spec: RolloutSpec,
        sampler: Sampler,
        policy: Policy,
        learner: Learner,
        stream: tuple[object, ...],
        lookups: Lookups,
    ) -> None:
        self._spec, self._environment = spec, spec.environment.started(lookups)
        self._sampler, self._learner, self._stream = sampler, learner, stream
        self._chat = Chat.load(policy)
        self._loop = asyncio.Runner()  # an engine belongs to the event loop that started it
        self._engine: Engine | None = None
        self.seconds = 0.0
        self.engines_started = 0

    def __enter__(self) -> Self:
        self._feedback_model = self._loop.run(self._environment.__aenter__())
        return self

    def __exit__(self, *_: object) -> None:
        with self._loop:
            self._loop.run(self._environment.__aexit__(None, None, None))
            if self._engine:
                self._loop.run(self._engine.close())

    def sample(self, rollouts: Mapping[Task, int], number: int, draft: Draft) -> None:
        """Plays each task so many times with the present weights, and stores the round's shard."""
        started = time.monotonic()
        self._loop.run(self._sample(rollouts, number, draft))
        self.seconds += time.monotonic() - started

    async def _sample(self, rollouts: Mapping[Task, int], number: int, draft: Draft) -> None:
        spec, last = self._spec, self._engine
        self._engine = await self._sampler.follow(self._learner, self._chat.context_limit, last)
        self.engines_started += self._engine is not last
        runner = RolloutRunner(
            spec,
            self._chat,
            self._engine,
            self._stream,
            number,
            feedback_model=self._feedback_model,
        )
        groups = await together(
            [together([runner.play(task, i) for i in range(n)]) for task, n in rollouts.items()]
        )
        require_working_verifier(groups, runner.verdicts)
        for warning in early_warnings(groups, runner.verdicts, spec) if number == 1 else ():
            draft.warn(warning)
        named = zip((group_digest(task, spec) for task in rollouts), groups, strict=True)
        write_groups(draft, number - 1, named, number)
