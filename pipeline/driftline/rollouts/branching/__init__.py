"""Ways to sample a task's trajectories from shared histories or under hints: see docs/turns.md."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar

from driftline.core.plugins import Plugin, by_kind
from driftline.core.records import Task, Trajectory
from driftline.environments import Environment
from driftline.models.samplers.teacher import ChatSampler
from driftline.rollouts.dialogue import RolloutRunner


class Branching(Plugin):
    edits_the_prompt: ClassVar[bool] = False

    @abstractmethod
    async def grow(self, runner: RolloutRunner, task: Task, count: int) -> list[Trajectory]:
        """Samples a task's group from `count` roots. A branch comes after its parent."""

    def problem_with(self, environment: Environment) -> str | None:
        return None

    def gold_problem(self, task: Task) -> str | None:
        return None

    def columns_read(self, task: Task) -> Any:
        """The values read from the task's row, or None. Editing them samples the task again."""
        return None

    @property
    def second_sampler(self) -> ChatSampler | None:
        """A teacher, which `grow` finds as `runner.second`."""
        return None


BUILT_IN = {
    "two_ways": "driftline.rollouts.branching.two_ways:TwoWays",
    "best_of_n": "driftline.rollouts.branching.best_of_n:BestOfN",
    "tree": "driftline.rollouts.branching.tree:Tree",
    "candidates": "driftline.rollouts.branching.sweet_rl:Candidates",
    "magnet": "driftline.rollouts.branching.magnet:Magnet",
    "rc_grpo": "driftline.rollouts.branching.rc_grpo:RewardConditioned",
}

AnyBranching = Annotated[Branching, by_kind(Branching, BUILT_IN)]
