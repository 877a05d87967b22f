"""Opens, steps and copies one instance, in the process that holds it, and checks what it says."""

import math
import pickle
import random
from dataclasses import dataclass, replace

import numpy as np

from driftline.core import exact_json
from driftline.core.records import Task, Turn
from driftline.environments import Context, Response
from driftline.environments.instances import Instance, StatefulEnvironment, seed_of


@dataclass(frozen=True)
class Opening:
    context: Context
    state_key: str | None = None


Copy = bytes | None
"""A pickled instance, if one was asked for and it can be copied."""


class Driver:
    def __init__(self, environment: StatefulEnvironment) -> None:
        self._environment = environment
        self._instance: Instance | None = None

    def open(self, task: Task, with_copy: bool) -> tuple[Opening, Copy]:
        self._instance = instance = open_seeded(self._environment, task, seed_of(task))
        context = self._environment.first_context(task, instance)
        self._require_small_text(context.messages)
        return Opening(context, _as_key(instance.state_key)), self._copy(with_copy)

    def step(self, turn: Turn, with_copy: bool) -> tuple[Response, Copy]:
        assert self._instance
        response = self._instance.step(turn)
        if not isinstance(response, Response):
            raise TypeError(f"step returned {response!r:.80}, and not a Response")
        reward = None if response.reward is None else float(response.reward)
        if not math.isfinite(reward or 0):
            raise ValueError(f"the reward is {reward}")
        self._require_small_text([response.feedback, response.context and vars(response.context)])
        key = _as_key(response.state_key or self._instance.state_key)
        copy = self._copy(with_copy and not response.end_reason)
        return replace(response, reward=reward, state_key=key), copy

    def load(self, copy: bytes) -> None:
        self._instance, generators = pickle.loads(copy)
        if generators:
            random.setstate(generators[0])
            np.random.set_state(generators[1])

    def close(self) -> None:
        instance, self._instance = self._instance, None
        if instance is not None:
            instance.close()

    def _copy(self, is_wanted: bool) -> Copy:
        if not (is_wanted and self._instance and self._instance.can_be_copied):
            return None
        is_isolated = self._environment.is_isolated
        generators = (random.getstate(), np.random.get_state()) if is_isolated else None
        return pickle.dumps((self._instance, generators))

    def _require_small_text(self, messages: object) -> None:
        limit = self._environment.max_output_mb
        if len(exact_json.dumps(messages).encode()) > limit * 2**20:  # a lone surrogate raises
            raise ValueError(f"an observation is longer than max_output_mb ({limit:g})")


def open_seeded(environment: StatefulEnvironment, task: Task, seed: int) -> Instance:
    if environment.is_isolated:  # many libraries draw from the global generators
        random.seed(seed)
        np.random.seed(seed % 2**32)
    if not isinstance(instance := environment.open(task, seed), Instance):
        raise TypeError(f"open returned {instance!r:.80}, and not an Instance")
    return instance


def _as_key(state: object) -> str | None:
    return None if state is None else str(state)
