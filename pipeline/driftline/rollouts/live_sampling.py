"""Samples from a model while it is being trained, with one engine for all rounds."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from driftline.core.records import Task
from driftline.models.chat import Chat
from driftline.models.policy import Policy
from driftline.models.samplers import Engine, Learner, Sampler
from driftline.rollouts.collection import group_digest
from driftline.rollouts.dialogue import RolloutRunner, RolloutSpec
from driftline.rollouts.health import early_warnings, require_working_verifier
from driftline.rollouts.shards import ShardRunner
from driftline.store.artifacts import Draft
from driftline.store.lookups import Lookups
from driftline.store.rows import write_groups


@dataclass
class LiveSampler:
    """A context manager that holds the engine, and any model of the environment, between rounds."""

    spec: RolloutSpec
    sampler: Sampler
    policy: Policy
    learner: Learner
    stream: tuple[object, ...]
    lookups: Lookups
    seconds: float = 0.0
    engines_started: int = 0

    def __enter__(self) -> Self:
        self._chat = Chat.load(self.policy)
        self._engine: Engine | None = None
        self._loop = asyncio.Runner()  # an engine belongs to the event loop that started it
        self._environment = self.spec.environment.started(self.lookups)
        self._feedback_model = self._loop.run(self._environment.__aenter__())
        return self

    def __exit__(self, *_: object) -> None:
        with self._loop:
            self._loop.run(self._environment.__aexit__(None, None, None))
            if self._engine:
                self._loop.run(self._engine.close())

    def sample(self, rollouts: Mapping[Task, int], number: int, draft: Draft) -> None:
        """Samples each task's rollouts with the current weights, and stores round `number`."""
        started, spec, chat, run = time.monotonic(), self.spec, self._chat, self._loop.run
        engine = run(self.sampler.follow(self.learner, chat.context_limit, self._engine))
        self.engines_started += engine is not self._engine
        self._engine = engine
        runner = RolloutRunner(spec, chat, engine, self.stream, number, None, self._feedback_model)
        shard = run(ShardRunner(runner).play(rollouts))
        require_working_verifier(shard.groups, shard.verdicts)
        for warning in early_warnings(shard.groups, shard.verdicts, spec) if number == 1 else ():
            draft.warn(warning)
        named = zip((group_digest(task, spec) for task in rollouts), shard.groups, strict=True)
        write_groups(draft, number - 1, named, number)
        self.seconds += time.monotonic() - started
