"""REFUEL's sampling (arXiv 2410.04612): two continuations of one history, up to one horizon."""

import random

from driftline.core.concurrency import together
from driftline.core.records import Branch, Task, Trajectory
from driftline.rollouts.branching import Branching
from driftline.rollouts.dialogue import RolloutRunner
from driftline.rollouts.states import DialogueState


class TwoWays(Branching):
    random_horizon: bool = True

    async def grow(self, runner: RolloutRunner, task: Task, count: int) -> list[Trajectory]:
        pairs = await together(self._pair(runner, task, sample) for sample in range(count))
        return [trajectory for pair in pairs for trajectory in pair]

    async def _pair(self, runner: RolloutRunner, task: Task, sample: int) -> list[Trajectory]:
        rng = random.Random(runner.seed(task, sample, "branch"))
        max_turns = runner.spec.environment_for(task).max_turns
        horizon = rng.randint(1, max_turns) if self.random_horizon else max_turns
        history = await runner.play_from(task, f"{sample}-history", rng.randint(1, horizon) - 1)
        history = await runner.add_feedback(history)
        # A dialogue that ended early is rolled back one turn. Both sides then sample it afresh:
        # keeping that turn for one of them would favour the replies that end a dialogue.
        is_over = history.end_reason is not None
        start = history.before_turn(len(history.turns)) if is_over else history
        labels = (f"{sample}a", f"{sample}b")
        first, second = await together(_play_to(horizon, runner, start, label) for label in labels)
        name, other = (runner.name(task, label) for label in labels)
        return [
            first.with_events({"turns_taken_back": int(is_over)}).trajectory(name, Branch()),
            second.trajectory(other, Branch(name, len(start.turns) + 1)),
        ]


async def _play_to(
    horizon: int, runner: RolloutRunner, start: DialogueState, label: str
) -> DialogueState:
    """Samples up to the horizon, and past it while the last turn is a tool call (no reward)."""
    return (await runner.play_from(start, label, horizon, past_calls=True)).at_horizon()
