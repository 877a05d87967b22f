"""Samples from a model while it is being trained, with one engine for all rounds."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Self

from driftline.core.failures import limit_failures
from driftline.core.records import Task
from driftline.models.chat import Chat
from driftline.models.samplers import Engine, Learner
from driftline.rollouts.collection import group_digest
from driftline.rollouts.dialogue import RolloutRunner
from driftline.rollouts.health import early_warnings, require_working_verifier
from driftline.rollouts.shards import Rollouts
from driftline.store.artifacts import Draft
from driftline.store.rows import write_groups


@dataclass
class LiveSampler:
    """A context manager that holds the engine, and any model of the environment, between rounds."""

    rollouts: Rollouts
    learner: Learner
    seconds: float = 0.0
    engines_started: int = 0

    def __enter__(self) -> Self:
        self._chat = Chat.load(self.rollouts.policy)
        self._engine: Engine | None = None
        self._loop = asyncio.Runner()  # an engine belongs to the event loop that started it
        self._environment = self.rollouts.spec.environment.started(self.rollouts.lookups)
        self._feedback_model = self._loop.run(self._environment.__aenter__())
        return self

    def __exit__(self, *_: object) -> None:
        with self._loop:
            self._loop.run(self._environment.__aexit__(None, None, None))
            if self._engine:
                self._loop.run(self._engine.close())

    def sample(self, tasks: Mapping[Task, int], number: int, draft: Draft) -> None:
        """Samples each task's rollouts with the current weights, and stores round `number`."""
        started, run = time.monotonic(), self._loop.run
        spec, stream, chat = self.rollouts.spec, self.rollouts.stream, self._chat
        engine = run(self.rollouts.sampler.follow(self.learner, chat.context_limit, self._engine))
        self.engines_started += engine is not self._engine
        self._engine = engine
        runner = RolloutRunner(spec, chat, engine, stream, number, None, self._feedback_model)
        with closing(runner):
            shard = run(self.rollouts.play(runner, tasks))
        if self.rollouts.sampler.frees_gpu_to_train:
            run(engine.free_gpu())
        self.learner.restore()
        require_working_verifier(shard.groups, shard.verdicts)
        causes = [one.failure for group in shard.groups for one in group if one.failure]
        total = sum(map(len, shard.groups))
        limit_failures("The environment", causes, total, self.rollouts.max_failure_rate)
        for warning in early_warnings(shard.groups, shard.verdicts, spec) if number == 1 else ():
            draft.warn(warning)
        named = zip((group_digest(task, spec) for task in tasks), shard.groups, strict=True)
        write_groups(draft, number - 1, named, number)
        self.seconds += time.monotonic() - started
