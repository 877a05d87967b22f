"""The `single` environment: one reply and no feedback, for tasks that only a judge can score."""

from collections.abc import Sequence

from pydantic import Field

from driftline.core.records import Task, Turn
from driftline.environments import Environment, Response
from driftline.environments.calling import final_answer


class Single(Environment):
    max_turns: int = Field(default=1, ge=1, le=1)

    def respond(self, task: Task, turns: Sequence[Turn]) -> Response:
        return final_answer(None, task, turns[-1])
