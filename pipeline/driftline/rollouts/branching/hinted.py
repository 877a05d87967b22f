"""The base of sampling under a hint, which must never reach a context that is trained on."""

from dataclasses import replace
from typing import ClassVar

from driftline.core.records import Branch, Task, Trajectory
from driftline.models.reprompting import after
from driftline.rollouts.branching import Branching
from driftline.rollouts.dialogue import RolloutRunner


class Hinted(Branching):
    edits_the_prompt: ClassVar[bool] = True

    @staticmethod
    async def play(runner: RolloutRunner, task: Task, label: str, system: str) -> Trajectory:
        """Samples under this system prompt, and stores the replies after the task's own."""
        end = await runner.play_from(replace(task, system=system), label)
        plain = (await runner.initial_state(task)).conversation.copy()
        return after(plain, end.trajectory(runner.name(task, label), Branch()))
