"""The `attempts` environment: like `retry`, but the policy is told how many attempts it has."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, Self

from pydantic import Field, model_validator

from driftline.core.hashing import seed_from
from driftline.core.records import Message, Task, Turn, with_preface
from driftline.environments import Response
from driftline.environments.retry import Retry


class Attempts(Retry):
    hides_budget: ClassVar[bool] = False

    min_turns: int = Field(default=1, ge=1)
    max_turns: int = Field(default=5, ge=1)
    feedback: str = Field(default="That is not correct.", min_length=1)

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.min_turns > self.max_turns:
            raise ValueError("min_turns is above max_turns. Lower it")
        return self

    def budget(self, task: Task) -> int:
        """The task's attempts. Its rollouts share them, or weights would reward a lucky draw."""
        choices = range(self.min_turns, self.max_turns + 1)
        return choices[seed_from("budget", task.task_id) % len(choices)]

    def opening(self, task: Task) -> list[Message]:
        return with_preface(super().opening(task), f"You have {_attempts(self.budget(task))}.")

    def respond(self, task: Task, turns: Sequence[Turn]) -> Response:
        response, left = super().respond(task, turns), self.budget(task) - len(turns)
        if response.end_reason:
            return response
        if not left:
            return Response(end_reason="max_turns", verdict=response.verdict)
        text = f"{self.feedback} You have {_attempts(left)} left."
        return replace(response, feedback=[Message(role="user", content=text)])

    def with_budget(self, turns: int) -> Self:
        return self.model_copy(update={"min_turns": turns, "max_turns": turns})


def _attempts(count: int) -> str:
    return f"{count} attempt{'s' * (count > 1)}"
