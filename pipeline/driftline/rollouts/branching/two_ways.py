"""REFUEL's data (arXiv 2410.04612): two continuations of one history, to one horizon."""

import random
from dataclasses import replace

from driftline.core.concurrency import together
from driftline.core.records import Branch, Task, Trajectory
from driftline.rollouts.branching.base import Branching
from driftline.rollouts.dialogue import DialogueState, RolloutRunner


class TwoWays(Branching):
    random_horizon: bool = True

    async def grow(self, runner: RolloutRunner, task: Task, count: int) -> list[Trajectory]:
        couples = await together(self._couple(runner, task, sample) for sample in range(count))
        return [trajectory for couple in couples for trajectory in couple]

    async def _couple(self, runner: RolloutRunner, task: Task, sample: int) -> list[Trajectory]:
        draw = random.Random(runner.seed(task, sample, "branch"))
        most = runner.spec.environment_for(task).max_turns
        horizon = draw.randint(1, most) if self.random_horizon else most
        history = await runner.play_on(task, f"{sample}-history", draw.randint(1, horizon) - 1)
        history = await runner.answered(history)
        # A dialogue that ended early is taken back by a turn. Both sides are then drawn afresh:
        # keeping that turn for one of them would favour the replies that end a dialogue.
        is_over = history.end_reason is not None
        start = history.before_turn(len(history.turns)) if is_over else history
        labels = (f"{sample}a", f"{sample}b")
        first, second = await together(_play_to(horizon, runner, start, label) for label in labels)
        name, other = (runner.name(task, label) for label in labels)
        return [
            first.noting({"turns_taken_back": int(is_over)}).trajectory(name, Branch()),
            second.trajectory(other, Branch(name, len(start.turns) + 1)),
        ]


async def _play_to(
    horizon: int, runner: RolloutRunner, start: DialogueState, label: str
) -> DialogueState:
    """A tool call has no reward yet, so the horizon waits for the next reply that is none."""
    state = await runner.play_on(start, label, horizon)
    while state.end_reason is None and state.turns[-1].tool_status:
        state = await runner.play_on(state, label, len(state.turns) + 1)
    return replace(state, end_reason=state.end_reason or "horizon")
