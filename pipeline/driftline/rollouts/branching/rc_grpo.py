"""RC-GRPO's sampling: a model that has learnt what the markers mean is asked to fail at times.

Its groups then hold both successes and failures. Rewards rank them, and never the markers.
"""

from dataclasses import replace

from pydantic import Field

from driftline.core.concurrency import together
from driftline.core.hashing import uniform_from
from driftline.core.records import Branch, Event, Task, Trajectory
from driftline.core.spec import Spec
from driftline.models.reprompting import appended
from driftline.rollouts.branching.hinted import Hinted
from driftline.rollouts.dialogue import RolloutRunner
from driftline.scorers.columns import problem_in


class Markers(Spec):
    """The prompt as it is stands for a high reward, so a model is served as it is evaluated."""

    low: str = Field(default="Reward goal: low.", min_length=1)
    high: str | None = Field(default=None, min_length=1)
    """Text of the system prompt that `low` takes the place of."""

    def marked_low(self, system: str) -> str:
        if self.high is None:
            return appended(system, self.low)
        if self.high not in system:
            raise ValueError(f"its system prompt lacks the marker {self.high!r}. Add it there")
        return system.replace(self.high, self.low)

    def gold_problem(self, task: Task) -> str | None:
        return problem_in(lambda: self.marked_low(task.system or ""))


class RewardConditioned(Markers, Hinted):
    low_share: float = Field(default=0.5, gt=0, lt=1)

    async def grow(self, runner: RolloutRunner, task: Task, count: int) -> list[Trajectory]:
        return await together(self._rollout(runner, task, sample) for sample in range(count))

    async def _rollout(self, runner: RolloutRunner, task: Task, sample: int) -> Trajectory:
        if uniform_from(runner.seed(task, sample, "marker")) >= self.low_share:
            return replace(await runner.play(task, sample), branch=Branch())
        played = await self.play(runner, task, str(sample), self.marked_low(task.system or ""))
        return replace(played, events=(Event(1, "marked_low", 1), *played.events))
