"""The interface of a branching."""

from abc import abstractmethod

from driftline.core.plugins import Plugin
from driftline.core.records import Task, Trajectory
from driftline.environments.base import Environment
from driftline.rollouts.dialogue import RolloutRunner


class Branching(Plugin):
    @abstractmethod
    async def grow(self, runner: RolloutRunner, task: Task, count: int) -> list[Trajectory]:
        """The task's group from `count` starts. Each has its `branch`, and follows its parent."""

    def problem_with(self, environment: Environment) -> str | None:
        return None
