"""REFUEL's data (arXiv 2410.04612): two continuations of one history, to one horizon."""

import random
from dataclasses import replace

from driftline.core.concurrency import together
from driftline.core.records import Branch, Task, Trajectory
from driftline.rollouts.branching.base import Branching
from driftline.rollouts.dialogue import Player, Position


class TwoWays(Branching):
    random_horizon: bool = True

    async def grow(self, player: Player, task: Task, count: int) -> list[Trajectory]:
        couples = await together(self._couple(player, task, sample) for sample in range(count))
        return [trajectory for couple in couples for trajectory in couple]

    async def _couple(self, player: Player, task: Task, sample: int) -> list[Trajectory]:
        draw = random.Random(player.seed(task, sample, "branch"))
        most = player.spec.environment_for(task).max_turns
        horizon = draw.randint(1, most) if self.random_horizon else most
        history = await player.play_on(task, f"{sample}-history", draw.randint(1, horizon) - 1)
        history = await player.answered(history)
        # A dialogue that ended early is taken back by a turn. Both sides are then drawn afresh:
        # keeping that turn for one of them would favour the replies that end a dialogue.
        is_over = history.end_reason is not None
        start = history.before_turn(len(history.turns)) if is_over else history
        labels = (f"{sample}a", f"{sample}b")
        first, second = await together(_play_to(horizon, player, start, label) for label in labels)
        name, other = (player.name(task, label) for label in labels)
        return [
            first.noting({"turns_taken_back": int(is_over)}).trajectory(name, Branch()),
            second.trajectory(other, Branch(name, len(start.turns) + 1)),
        ]


async def _play_to(horizon: int, player: Player, start: Position, label: str) -> Position:
    """A tool call has no reward yet, so the horizon waits for the next reply that is none."""
    position = await player.play_on(start, label, horizon)
    while position.end_reason is None and position.turns[-1].tool_status:
        position = await player.play_on(position, label, len(position.turns) + 1)
    return replace(position, end_reason=position.end_reason or "horizon")
