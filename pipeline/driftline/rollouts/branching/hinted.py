"""The base of sampling under a hint, which must never reach a context that is trained on."""

from dataclasses import replace
from typing import ClassVar

from driftline.core.errors import BadInputError
from driftline.core.records import Branch, Task, Trajectory
from driftline.models.conversation import Conversation
from driftline.models.reprompting import after
from driftline.rollouts.branching import Branching
from driftline.rollouts.dialogue import RolloutRunner


class Hinted(Branching):
    edits_the_prompt: ClassVar[bool] = True

    @staticmethod
    async def play(runner: RolloutRunner, task: Task, label: str, system: str) -> Trajectory:
        """Samples under this system prompt, and stores the replies after the task's own."""
        end = await runner.play_from(replace(task, system=system), label)
        hinted = end.before_turn(1).conversation  # with this very instance's first observation
        first, *rest = hinted.said
        if first["role"] != "system" or system not in first["content"]:
            raise BadInputError(
                "sample.branching: its hint goes in the task's system prompt, which the "
                "environment's `opening` leaves out. Start that with `task.opening`."
            )
        own = first["content"].replace(system, task.system or "")
        plain = Conversation(
            runner.chat, [first | {"content": own}, *rest] if own else rest, hinted.tools
        )
        return after(plain, end.trajectory(runner.name(task, label), Branch()))
