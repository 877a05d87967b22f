"""RISE's data: at each turn, the best of several attempts goes on."""

from typing import Annotated

from pydantic import Field

from driftline.core.concurrency import together
from driftline.core.records import Branch, Task, Trajectory
from driftline.environments.base import Environment
from driftline.rollouts.branching.base import Branching
from driftline.rollouts.dialogue import DialogueState, RolloutRunner


class BestOfN(Branching):
    candidates: list[Annotated[int, Field(ge=1)]] = Field(default=[1, 16], min_length=1)
    """By turn. The last number holds for all later ones."""

    async def grow(self, runner: RolloutRunner, task: Task, count: int) -> list[Trajectory]:
        return await together(self._climb(runner, task, sample) for sample in range(count))

    def problem_with(self, environment: Environment) -> str | None:
        has_verifier = getattr(environment, "verifier", None) or environment.is_users_own
        return (
            None if has_verifier else "best_of_n ranks by the environment's verifier. Give it one"
        )

    async def _climb(self, runner: RolloutRunner, task: Task, sample: int) -> Trajectory:
        state = runner.opening(task)
        while state.end_reason is None:
            done = len(state.turns)
            count = self.candidates[min(done, len(self.candidates) - 1)]
            attempts = (runner.play_on(state, f"{sample}.{i}", done + 1) for i in range(count))
            best, *others = sorted(await together(attempts), key=_merit, reverse=True)
            tokens = sum(len(other.turns[-1].token_ids) for other in others)
            passed_over = {"candidates_passed_over": len(others), "tokens_passed_over": tokens}
            state = (await runner.answered(best)).noting(passed_over)
        return state.trajectory(runner.name(task, sample), Branch())


def _merit(state: DialogueState) -> tuple[bool, bool, float]:
    """A reply that could not be judged comes last, and one that was cut off just before it."""
    value = state.verdict.value if state.verdict else 0.0
    return value is not None, not state.turns[-1].cut_off, value or 0.0
