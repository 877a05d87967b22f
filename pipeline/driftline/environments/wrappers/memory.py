"""The `memory` environment of MEM1: the policy keeps a note, and sees only its latest turn."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self, cast

from driftline.core.records import Message, Task, Turn, with_preface
from driftline.environments import Context, Response
from driftline.environments.instances import Instance
from driftline.environments.wrappers import Wrapper, opened, value_of

_NOTE = re.compile(r"<memory>.*?(?:</memory>|\Z)", re.DOTALL)


class Memory(Wrapper):
    builds_contexts: ClassVar[bool] = True

    instructions: str = (
        "You will see only this message, your latest reply and its result. So start each reply "
        "with <memory>all that you need to remember</memory>, and then act."
    )

    @property
    def gives_rewards(self) -> bool:  # type: ignore[override]
        return self.inner_has_scores

    @property
    def reward_scoring(self) -> Mapping[str, Any]:  # type: ignore[override]
        return self.inner_scoring

    def open(self, task: Task, seed: int) -> Instance:
        inner, context = opened(self.environment, task, seed)
        opening = with_preface(cast(list[Message], context.messages), self.instructions)
        return _Forgetful(inner, replace(context, messages=opening))

    def first_context(self, task: Task, instance: Instance) -> Context:
        return cast(_Forgetful, instance).opening

    def with_budget(self, turns: int) -> Self:
        changes = {"max_turns": turns, "environment": self.environment.with_budget(turns)}
        return self.model_copy(update=changes)


class _Forgetful(Instance):
    def __init__(self, inner: Instance, opening: Context) -> None:
        self._inner, self.opening = inner, opening
        self.state_key, self.can_be_copied = inner.state_key, inner.can_be_copied

    def step(self, turn: Turn) -> Response:
        # A note may mention an action without taking it.
        action = replace(turn, text=_NOTE.sub("", turn.reply).strip(), translation=None)
        response = self._inner.step(action)
        self.state_key = self._inner.state_key
        if response.verdict:  # the score stage's own verifier would read the note as well
            response = replace(response, reward=value_of(response.verdict))
        if response.end_reason or turn.turn == 1:  # nothing is old enough to forget
            return response
        latest = [Message(role="assistant", content=turn.reply), *response.feedback]
        context = replace(self.opening, messages=[*self.opening.messages, *latest])
        return replace(response, context=context)

    def close(self) -> None:
        self._inner.close()
