"""SWEET-RL's sampling: several candidates for each turn of a rollout, none of which goes on."""

from pydantic import Field

from driftline.core.concurrency import together
from driftline.core.records import Branch, Task, Trajectory
from driftline.rollouts.branching import Branching
from driftline.rollouts.dialogue import RolloutRunner


class Candidates(Branching):
    per_turn: int = Field(default=16, ge=2)
    """The rollout's own turn is one of them."""

    async def grow(self, runner: RolloutRunner, task: Task, count: int) -> list[Trajectory]:
        families = await together(self._family(runner, task, sample) for sample in range(count))
        return [trajectory for family in families for trajectory in family]

    async def _family(self, runner: RolloutRunner, task: Task, sample: int) -> list[Trajectory]:
        end, parent = await runner.play_from(task, sample), runner.name(task, sample)

        async def candidate(turn: int, number: int) -> Trajectory:
            label = f"{sample}.{turn}.{number}"
            state = await runner.play_from(end.before_turn(turn), label, turn)
            return state.at_horizon().trajectory(runner.name(task, label), Branch(parent, turn))

        rollout, others = end.trajectory(parent, Branch()), range(1, self.per_turn)
        turns = () if rollout.failure else range(1, len(end.turns) + 1)
        return [rollout, *await together(candidate(turn, n) for turn in turns for n in others)]
