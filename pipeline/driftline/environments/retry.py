"""The retry environment of DRIFT (arXiv 2605.31455): a wrong answer earns another attempt."""

from collections.abc import Sequence
from typing import ClassVar

from pydantic import Field

from driftline.core.records import Task, Turn
from driftline.environments import Environment, Response, saying
from driftline.scorers import AnyVerifier
from driftline.scorers.base import judge


class Retry(Environment):
    hides_budget: ClassVar[bool] = True

    verifier: AnyVerifier = Field(default="math", validate_default=True)
    feedback: str = Field(default="That is not correct. Try again.", min_length=1)

    def respond(self, task: Task, turns: Sequence[Turn]) -> Response:
        verdict = judge(self.verifier, task, turns[-1])
        if verdict.value is None:  # the reply may be right, so the policy is not told otherwise
            return Response(end_reason="verifier_failed", verdict=verdict)
        if self.verifier.passes(verdict):
            return Response(end_reason="solved", verdict=verdict)
        return saying(self.feedback, verdict=verdict)

    def gold_problem(self, task: Task) -> str | None:
        return self.verifier.gold_problem(task)
