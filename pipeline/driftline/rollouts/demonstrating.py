"""Plays demonstrations in an environment with state, which supplies observations and rewards."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace

from driftline.core.concurrency import together
from driftline.core.logs import turn_indices
from driftline.core.records import (
    DEMONSTRATION,
    ENVIRONMENT_FAILED,
    LIMITS,
    Message,
    Task,
    Trajectory,
    Turn,
)
from driftline.models.chat import Chat
from driftline.models.conversation import Conversation
from driftline.models.samplers import Completion, Engine, Request
from driftline.rollouts.dialogue import RolloutRunner, RolloutSpec
from driftline.rollouts.given_turns import given_turn
from driftline.rollouts.states import DialogueState

Demonstrations = Mapping[Task, Sequence[Message]]


def demonstrated(
    spec: RolloutSpec, chat: Chat, given: Demonstrations, round_number: int
) -> list[Trajectory]:
    """Each one's `end_reason` is DEMONSTRATION, unless a limit or a fault kept it from its end."""

    async def play_all() -> list[Trajectory]:
        limitless = spec.model_copy(update={"max_total_tokens": None})
        with closing(_Demonstrator(limitless, chat, _NoEngine(), (), round_number)) as runner:
            runner.given = given
            return await together(map(runner.demonstrate, given))

    return asyncio.run(play_all())


class _Demonstrator(RolloutRunner):
    given: Demonstrations

    async def demonstrate(self, task: Task) -> Trajectory:
        count = len(self._places(task))
        state = await self.play_from(task, "expert", count)
        unplayed = count - len(state.turns)
        is_stopped = unplayed and state.end_reason in LIMITS
        if not is_stopped and state.end_reason != ENVIRONMENT_FAILED:
            state = replace(state, end_reason=DEMONSTRATION)
        return state.with_events({"replies_after_the_end": unplayed}).trajectory(
            self.name(task, "expert")
        )

    async def _take_turn(
        self, state: DialogueState, sample: int | str, conversation: Conversation
    ) -> Turn:
        place = self._places(state.task)[len(state.turns)]
        reply, *following = self.given[state.task][place : place + 2]
        next_role = following[0]["role"] if following else None
        return given_turn(conversation, dict(reply), next_role, len(state.turns) + 1)

    def _places(self, task: Task) -> list[int]:
        return turn_indices(list(map(dict, self.given[task])))


class _NoEngine(Engine):
    async def generate(self, request: Request) -> Completion:
        raise NotImplementedError("a demonstration is not sampled")
