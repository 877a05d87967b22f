"""Best-of-N sampling, as in RISE: each turn is sampled several times, and the best continues."""

from typing import Annotated

from pydantic import Field

from driftline.core.concurrency import together
from driftline.core.records import Branch, Task, Trajectory
from driftline.environments import Environment, has_scores
from driftline.rollouts.branching import Branching
from driftline.rollouts.dialogue import RolloutRunner
from driftline.rollouts.states import DialogueState


class BestOfN(Branching):
    candidates: list[Annotated[int, Field(ge=1)]] = Field(default=[1, 16], min_length=1)
    """How many replies to sample at each turn. The last number applies to all later turns."""

    async def grow(self, runner: RolloutRunner, task: Task, count: int) -> list[Trajectory]:
        return await together(self._rollout(runner, task, sample) for sample in range(count))

    def problem_with(self, environment: Environment) -> str | None:
        if has_scores(environment) or environment.is_users_own:
            return None
        return "best_of_n ranks by the environment's verifier. Give it one"

    async def _rollout(self, runner: RolloutRunner, task: Task, sample: int) -> Trajectory:
        state = await runner.initial_state(task)
        while state.end_reason is None:
            done = len(state.turns)
            count = self.candidates[min(done, len(self.candidates) - 1)]
            attempts = (runner.play_from(state, f"{sample}.{i}", done + 1) for i in range(count))
            best, *others = sorted(await together(attempts), key=_rank, reverse=True)
            tokens = sum(len(other.turns[-1].token_ids) for other in others)
            passed_over = {"candidates_passed_over": len(others), "tokens_passed_over": tokens}
            state = (await runner.add_feedback(best)).with_events(passed_over)
        return state.trajectory(runner.name(task, sample), Branch())


def _rank(state: DialogueState) -> tuple[bool, bool, float]:
    """A sort key by score. Cut-off replies rank below the rest, and unscored ones last."""
    value = state.verdict.value if state.verdict else 0.0
    return value is not None, not state.turns[-1].cut_off, value or 0.0
