"""The base of environments that run a partner: a frozen model started beside the policy."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import cache, partial
from typing import Any, ClassVar

from pydantic import Field

from driftline.core import progress
from driftline.core.errors import DriftlineError
from driftline.core.records import Message, Turn, without_reasoning
from driftline.environments import Environment, FeedbackModel, FeedbackRequest, Response, saying
from driftline.scorers.judges.asking import NoVerdictError, Question, Reply
from driftline.scorers.judges.cache import start_model
from driftline.scorers.judges.settings import ChatModel
from driftline.store.lookups import Lookups

AskPartner = Callable[[Sequence[Message], int], Awaitable[Reply]]
"""Gets the partner's reply, without its reasoning, from a dialogue and a seed.

A reply that was cut off is trimmed to its last whole sentence, if it has one.
"""
_SENTENCES = re.compile(r".*(?:[.!?](?=\s)|[\u3002\uff01\uff1f])", re.DOTALL)


class Partner(ChatModel):
    shorthand = "model"

    role: ClassVar[str] = "partner"

    temperature: float = Field(default=0.7, ge=0, le=2)
    max_tokens: int = Field(default=256, ge=1)


class PartnerEnvironment(Environment):
    partner: Partner

    @abstractmethod
    async def write_feedback(self, ask: AskPartner, request: FeedbackRequest) -> Response: ...

    def contents(self, lookups: Lookups) -> dict[str, Any]:
        return self.identity() | {"partner": self.partner.pinned_identity(lookups)}

    def check_setup(self, lookups: Lookups) -> None:
        self.partner.check_setup(lookups)

    @asynccontextmanager
    async def started(self, lookups: Lookups) -> AsyncIterator[FeedbackModel]:
        model = await start_model(self.partner, lookups, Counter())
        warn_once = cache(progress.warn)

        async def ask(messages: Sequence[Message], seed: int) -> Reply:
            try:
                reply = await model.answer(Question(messages), seed)
            except NoVerdictError as failure:  # ending the dialogue would count against the policy
                raise DriftlineError(
                    f"The environment's partner gave no reply ({failure}). Finished shards are "
                    "kept: mend it, or give it a longer context, and run again."
                ) from failure
            text = without_reasoning(reply.text).strip()
            if reply.is_cut_off and not text:
                warn_once(
                    "The partner said nothing within its max_tokens, which its reasoning counts "
                    "towards. Raise sample.environment.partner.max_tokens."
                )
            whole = _SENTENCES.match(text) if reply.is_cut_off else None
            return Reply(whole[0] if whole else text, reply.is_cut_off)

        try:
            yield partial(self.write_feedback, ask)
        finally:
            await model.close()


def going_on(turn: Turn, feedback: str) -> Response:
    """Ends on a reply that was cut off, since going on would hide that from a judge."""
    return Response(end_reason=turn.stop_reason) if turn.cut_off else saying(feedback)


def partner_of(environment: Environment | None) -> Partner | None:
    return environment.partner if isinstance(environment, PartnerEnvironment) else None
