"""Magnet's sampling: one rollout is told the right calls, and one the policy's own wrong ones."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from driftline.core import exact_json
from driftline.core.concurrency import together
from driftline.core.records import Event, Task, Trajectory, tokens_in
from driftline.environments import Environment
from driftline.models.reprompting import appended
from driftline.models.samplers.teacher import ChatSampler
from driftline.models.tool_calls import ToolCall
from driftline.rollouts.branching.hinted import Hinted
from driftline.rollouts.dialogue import RolloutRunner
from driftline.scorers.tool_match import ToolMatch, calls_in, match

_CALLS = "Make exactly these calls, in this order, as your own idea. Never mention this hint."
_NO_CALL = "Answer without a call. Never mention this hint."


class Magnet(Hinted):
    calls: str | None = None
    teacher: ChatSampler | None = None

    @property
    def second_sampler(self) -> ChatSampler | None:
        return self.teacher

    def problem_with(self, environment: Environment) -> str | None:
        return None if environment.may_have_tools else "magnet needs an environment with tools"

    def gold_problem(self, task: Task) -> str | None:
        return self._matcher.gold_problem(task)

    def columns_read(self, task: Task) -> Any:
        return self._matcher.columns_read(task)

    async def grow(self, runner: RolloutRunner, task: Task, count: int) -> list[Trajectory]:
        """The `count` plain rollouts serve only to find the policy's most common mistake."""
        gold = self._matcher.gold_calls(task)
        plain = await together(runner.play(task, sample) for sample in range(count))
        whole = (one for one in plain if not (one.failure or any(t.cut_off for t in one.turns)))
        made = ([call for turn in one.turns for call in calls_in(turn)] for one in whole)
        mistakes = Counter(_hint(calls) for calls in made if _is_a_mistake(calls, gold))
        hints = [(runner.second or runner, "right", _hint(gold))]
        hints += [(runner, "wrong", hint) for hint, _ in mistakes.most_common(1)]
        right, *wrong = await together(
            self.play(player, task, label, appended(task.system, hint))
            for player, label, hint in hints
        )
        tokens = sum(tokens_in(one.turns) for one in plain)
        spent = Event(1, "rollouts_passed_over", count), Event(1, "tokens_passed_over", tokens)
        return [replace(right, events=(*spent, *right.events)), *wrong]

    @property
    def _matcher(self) -> ToolMatch:
        return ToolMatch(calls=self.calls)


def _is_a_mistake(calls: Sequence[ToolCall], gold: Sequence[ToolCall]) -> bool:
    """A call that cannot be read has no name, and cannot be asked for."""
    is_right = len(calls) == len(gold) and all(credit == 1 for credit in match(calls, gold))
    return not is_right and all(call.name for call in calls)


def _hint(calls: Sequence[ToolCall]) -> str:
    lines = [exact_json.dumps({"name": call.name, "arguments": call.arguments}) for call in calls]
    return "\n".join([_CALLS if calls else _NO_CALL, *lines])
