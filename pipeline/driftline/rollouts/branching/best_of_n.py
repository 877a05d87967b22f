"""RISE's data: at each turn, the best of several attempts goes on."""

from typing import Annotated

from pydantic import Field

from driftline.core.concurrency import together
from driftline.core.records import Branch, Task, Trajectory
from driftline.environments.base import Environment
from driftline.rollouts.branching.base import Branching
from driftline.rollouts.dialogue import Player, Position


class BestOfN(Branching):
    candidates: list[Annotated[int, Field(ge=1)]] = Field(default=[1, 16], min_length=1)
    """By turn. The last number holds for all later ones."""

    async def grow(self, player: Player, task: Task, count: int) -> list[Trajectory]:
        return await together(self._climb(player, task, sample) for sample in range(count))

    def problem_with(self, environment: Environment) -> str | None:
        has_verifier = getattr(environment, "verifier", None) or environment.is_users_own
        return (
            None if has_verifier else "best_of_n ranks by the environment's verifier. Give it one"
        )

    async def _climb(self, player: Player, task: Task, sample: int) -> Trajectory:
        position = player.opening(task)
        while position.end_reason is None:
            done = len(position.turns)
            count = self.candidates[min(done, len(self.candidates) - 1)]
            attempts = (player.play_on(position, f"{sample}.{i}", done + 1) for i in range(count))
            best, *others = sorted(await together(attempts), key=_merit, reverse=True)
            tokens = sum(len(other.turns[-1].token_ids) for other in others)
            passed_over = {"candidates_passed_over": len(others), "tokens_passed_over": tokens}
            position = (await player.answered(best)).noting(passed_over)
        return position.trajectory(player.name(task, sample), Branch())


def _merit(position: Position) -> tuple[bool, bool, float]:
    """A reply that could not be judged comes last, and one that was cut off just before it."""
    value = position.verdict.value if position.verdict else 0.0
    return value is not None, not position.turns[-1].cut_off, value or 0.0
