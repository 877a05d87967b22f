"""Ways to sample a task's trajectories from shared histories. docs/methods.md describes each."""

from abc import abstractmethod
from typing import Annotated

from driftline.core.plugins import Plugin, by_kind
from driftline.core.records import Task, Trajectory
from driftline.environments import Environment
from driftline.rollouts.dialogue import RolloutRunner


class Branching(Plugin):
    @abstractmethod
    async def grow(self, runner: RolloutRunner, task: Task, count: int) -> list[Trajectory]:
        """Samples a task's group from `count` roots. A branch comes after its parent."""

    def problem_with(self, environment: Environment) -> str | None:
        return None


BUILT_IN = {
    "two_ways": "driftline.rollouts.branching.two_ways:TwoWays",
    "best_of_n": "driftline.rollouts.branching.best_of_n:BestOfN",
    "tree": "driftline.rollouts.branching.tree:Tree",
}

AnyBranching = Annotated[Branching, by_kind(Branching, BUILT_IN)]
