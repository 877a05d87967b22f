"""The interface of a branching strategy, which samples trajectories that share a history."""

from abc import abstractmethod

from driftline.core.plugins import Plugin
from driftline.core.records import Task, Trajectory
from driftline.environments.base import Environment
from driftline.rollouts.dialogue import RolloutRunner


class Branching(Plugin):
    @abstractmethod
    async def grow(self, runner: RolloutRunner, task: Task, count: int) -> list[Trajectory]:
        """Samples a task's group from `count` roots. A branch comes after its parent."""

    def problem_with(self, environment: Environment) -> str | None:
        return None
