"""The `reflections` environment of MR-Search: whole attempts, with a reflection between two."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self, cast

from pydantic import Field, model_validator

from driftline.core.records import Task, Turn
from driftline.environments import Context, Response, saying
from driftline.environments.instances import Instance
from driftline.environments.wrappers import Wrapper, opened, value_of


class Reflections(Wrapper):
    attempts: int = Field(default=3, ge=2)
    instructions: str = (
        "That attempt is over. Reflect on it briefly: what did you learn, and what will you change?"
    )
    restart: str = "Now make a fresh attempt."

    @model_validator(mode="after")
    def _can_score_attempts(self) -> Self:
        if not self.inner_has_scores:
            raise ValueError("each attempt needs a score, so wrap a verifier or an own reward")
        return self

    @property
    def reward_scoring(self) -> Mapping[str, Any]:  # type: ignore[override]
        return {**self.inner_scoring, "total": "last"}

    def open(self, task: Task, seed: int) -> Instance:
        return _Chain(self, task, seed)

    def first_context(self, task: Task, instance: Instance) -> Context:
        return cast(_Chain, instance).opening

    def _turns_needed(self) -> int:
        return self.attempts * (self.environment.max_turns + 1) - 1


class _Chain(Instance):
    """Only an attempt's last turn has a reward, which is that attempt's score."""

    _inner: Instance | None

    def __init__(self, settings: Reflections, task: Task, seed: int) -> None:
        self._settings, self._task, self._seed = settings, task, seed
        self._attempts = 0
        self._begin()

    def step(self, turn: Turn) -> Response:
        settings = self._settings
        if self._inner is None:  # this turn was the reflection
            self._begin()
            return saying(f"{settings.restart}\n\n{self.opening.messages[-1]['content']}")
        self._turns += 1
        response = self._inner.step(replace(turn, turn=self._turns))
        self._rewards.append(response.reward or 0.0)
        if not response.end_reason and self._turns < settings.environment.max_turns:
            return replace(response, reward=None, state_key=None, context=None)
        self.close()
        score = value_of(response.verdict) if response.verdict else math.fsum(self._rewards)
        is_last = self._attempts == settings.attempts
        after = Response(end_reason="answered") if is_last else saying(settings.instructions)
        own = {name: getattr(response, name) for name in ("verdict", "tool_status", "events")}
        return replace(after, reward=score, **own)

    def close(self) -> None:
        inner, self._inner = self._inner, None
        if inner:
            inner.close()

    def _begin(self) -> None:
        self._inner, self.opening = opened(self._settings.environment, self._task, self._seed)
        self._attempts, self._turns, self._rewards = self._attempts + 1, 0, list[float]()
