"""Environments that change how another one is played. That one may have state or not."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Any, Self

from pydantic import SerializeAsAny, model_validator

from driftline.core.records import Task, ToolSchema, Turn, Verdict
from driftline.environments import (
    AnyEnvironment,
    Context,
    Environment,
    FeedbackModel,
    Response,
    has_scores,
    opening_context,
    verifier_of,
)
from driftline.environments.instances import Instance, StatefulEnvironment
from driftline.environments.instances.driver import open_seeded
from driftline.environments.partners.base import partner_of
from driftline.store.lookups import Lookups

_LIMITS = ("max_instances", "step_timeout", "max_output_mb", "reuse_processes")


class Wrapper(StatefulEnvironment):
    environment: SerializeAsAny[AnyEnvironment]

    @model_validator(mode="after")
    def _follow_the_inner_one(self) -> Self:
        inner = self.environment
        if partner_of(inner) or inner.judges_with_its_model or inner.kind == "agent":
            raise ValueError(f"{self.kind} cannot wrap {inner.kind}, which has a loop of its own")
        limits = {name: getattr(inner, name) for name in _LIMITS if hasattr(inner, name)}
        defaults = limits | {"max_turns": self._turns_needed()}
        vars(self).update({k: v for k, v in defaults.items() if k not in self.model_fields_set})
        return self

    @property
    def is_isolated(self) -> bool:  # type: ignore[override]
        return self.environment.has_state and getattr(self.environment, "is_isolated", False)

    @property
    def reads_whole_task(self) -> bool:  # type: ignore[override]
        return self.environment.reads_whole_task

    @property
    def feedback_role(self) -> str:  # type: ignore[override]
        return self.environment.feedback_role

    @property
    def stop_texts(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.environment.stop_texts

    @property
    def inner_has_scores(self) -> bool:
        return has_scores(self.environment)

    @property
    def inner_scoring(self) -> Mapping[str, Any]:
        """The settings of the `environment` scorer, where the inner one's verdicts are rewards."""
        if verifier := verifier_of(self.environment):
            return {"pass_at": verifier.passing, "total": "last"}
        return self.environment.reward_scoring

    def tools(self) -> list[ToolSchema]:
        return self.environment.tools()

    def check(self) -> None:
        self.environment.check()

    def check_setup(self, lookups: Lookups) -> None:
        self.environment.check_setup(lookups)

    def contents(self, lookups: Lookups) -> dict[str, Any]:
        return self.identity() | {"environment": self.environment.contents(lookups)}

    def started(self, lookups: Lookups) -> AbstractAsyncContextManager[FeedbackModel | None]:
        return self.environment.started(lookups)

    def preload(self) -> None:
        if isinstance(self.environment, StatefulEnvironment):
            self.environment.preload()

    def gold_problem(self, task: Task) -> str | None:
        return self.environment.gold_problem(task)

    def columns_read(self, task: Task) -> Any:
        return self.environment.columns_read(task)

    def _turns_needed(self) -> int:
        return self.environment.max_turns


def opened(environment: Environment, task: Task, seed: int) -> tuple[Instance, Context]:
    """An instance of any environment, and what the policy would read first in it."""
    if environment.has_state:
        assert isinstance(environment, StatefulEnvironment)
        instance = open_seeded(environment, task, seed)
        return instance, environment.first_context(task, instance)
    return _Dialogue(environment, task), opening_context(environment, task)


def value_of(verdict: Verdict) -> float:
    if verdict.value is None:
        raise RuntimeError(f"the verifier failed ({verdict.detail})")
    return verdict.value


class _Dialogue(Instance):
    """The state of an environment that has none is the turns so far."""

    def __init__(self, environment: Environment, task: Task) -> None:
        self._environment, self._task = environment, task
        self._turns: Sequence[Turn] = ()

    def step(self, turn: Turn) -> Response:
        response = self._environment.respond(self._task, (*self._turns, turn))
        self._turns = (*self._turns, replace(turn, tool_status=response.tool_status))
        return response
