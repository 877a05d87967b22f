"""A model that writes text for a stage, such as a task's variants. Its replies are cached."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar

from pydantic import Field

from driftline.core.concurrency import together
from driftline.core.failures import limit_failures
from driftline.core.records import Message, without_reasoning
from driftline.scorers.judges.asking import NoVerdictError, Question, Reply
from driftline.scorers.judges.cache import JudgeSession, in_sessions
from driftline.scorers.judges.settings import ChatModel
from driftline.store.jobs import Store

Write = Callable[[Sequence[str]], list[Reply | None]]
"""Answers each prompt, without reasoning. None stands for a call that failed."""


class Writer(ChatModel):
    shorthand = "model"

    role: ClassVar[str] = "writer"

    max_tokens: int = Field(default=2048, ge=1)

    @property
    def setting(self) -> str:
        return "The writer's model"

    @contextmanager
    def writing(self, store: Store, usage: Counter[str], limit: float) -> Iterator[Write]:
        """On exit, raises if more than the share `limit` of the prompts got no reply."""
        causes: list[str | None] = []

        async def ask(session: JudgeSession, prompt: str) -> Reply | None:
            try:
                reply = await session.ask(Question([Message(role="user", content=prompt)]), _bare)
            except NoVerdictError as failure:
                causes.append(str(failure))
                return None
            causes.append(None)
            return reply

        async def ask_all(session: JudgeSession, prompts: Sequence[str]) -> list[Reply | None]:
            return await together(ask(session, prompt) for prompt in prompts)

        with in_sessions(self, store, usage, ask_all) as write:
            yield write
        failed = list(filter(None, causes))
        limit_failures("The writer", failed, len(causes), limit, things="prompts")


def quoted(text: str) -> str:
    """Text for a writer's prompt, as a JSON string. A small model would copy a judge's fences."""
    return json.dumps(text, ensure_ascii=False)


def writer_of(part: object) -> Writer | None:
    """The `writer` among a plug-in's settings, if it has one."""
    return getattr(part, "writer", None)


def _bare(reply: Reply) -> Reply:
    return Reply(without_reasoning(reply.text).strip(), reply.is_cut_off)
