"""A model that writes text for a stage, such as a task's variants. Its replies are cached."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

from anyio.from_thread import start_blocking_portal
from pydantic import Field

from driftline.core.concurrency import together
from driftline.core.errors import DriftlineError
from driftline.core.records import Message, without_reasoning
from driftline.scorers.judges.asking import NoVerdictError, Question, Reply
from driftline.scorers.judges.cache import CachedModel, JudgeSession
from driftline.scorers.judges.settings import ChatModel
from driftline.store.jobs import Store
from driftline.store.lookups import Lookups

Write = Callable[[Sequence[str]], list[Reply | None]]
"""Answers each prompt, without reasoning. None stands for a call that failed."""


class Writer(ChatModel):
    shorthand = "model"

    role: ClassVar[str] = "writer"

    max_tokens: int = Field(default=2048, ge=1)

    @property
    def setting(self) -> str:
        return "The writer's model"

    def contents(self, lookups: Lookups) -> dict[str, Any]:
        return self.identity() | {"model": self.model_identity(lookups)}

    @contextmanager
    def writing(self, store: Store, usage: Counter[str], limit: float) -> Iterator[Write]:
        """On exit, raises if more than the share `limit` of the prompts got no reply."""
        model, causes = CachedModel(self, store, usage), list[str | None]()

        async def ask(session: JudgeSession, prompt: str) -> Reply | None:
            try:
                reply = await session.ask(Question([Message(role="user", content=prompt)]), _bare)
            except NoVerdictError as failure:
                causes.append(str(failure))
                return None
            causes.append(None)
            return reply

        async def ask_all(prompts: Sequence[str]) -> list[Reply | None]:
            session = JudgeSession(model)
            return await together(ask(session, prompt) for prompt in prompts)

        with start_blocking_portal() as loop:
            try:
                yield lambda prompts: loop.call(ask_all, prompts)
            finally:
                loop.call(model.close)
        if len(failed := list(filter(None, causes))) > limit * len(causes):
            raise DriftlineError(
                f"The writer gave no reply to {len(failed)} of {len(causes)} prompts, first with: "
                f"{failed[0][:300]!a}. Its other replies are kept. Run again to retry, or accept "
                f"the failures by raising score.max_failure_rate (now {limit:g})."
            )


def quoted(text: str) -> str:
    """Text for a writer's prompt, as a JSON string. A small model would copy a judge's fences."""
    return json.dumps(text, ensure_ascii=False)


def writer_of(part: object) -> Writer | None:
    """The `writer` among a plug-in's settings, if it has one."""
    return getattr(part, "writer", None)


def _bare(reply: Reply) -> Reply:
    return Reply(without_reasoning(reply.text).strip(), reply.is_cut_off)
