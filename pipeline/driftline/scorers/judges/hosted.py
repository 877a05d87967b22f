"""Runs a judge's model on one of Driftline's own samplers."""

import asyncio
from collections import Counter

from driftline.models.chat import Chat
from driftline.models.conversation import Conversation
from driftline.models.samplers import Distribution, Engine, Request, context_on
from driftline.scorers.judges.asking import (
    TOP_LOGPROBS,
    NoVerdictError,
    Question,
    Reply,
    digit_tokens,
)
from driftline.scorers.judges.settings import ChatModel

_VERDICT_TOKENS = 6


class Hosted:
    def __init__(
        self, settings: ChatModel, chat: Chat, engine: Engine, usage: Counter[str]
    ) -> None:
        self._settings, self._chat, self._engine, self._usage = settings, chat, engine, usage
        self._semaphore = asyncio.Semaphore(engine.concurrency)
        self._limit = context_on(engine, chat.context_limit)

    async def answer(self, question: Question, seed: int) -> Reply:
        chat, conversation = self._chat, Conversation(self._chat, question.messages)
        ids = conversation.context + conversation.begin_with(question.lead)
        wanted = _VERDICT_TOKENS if question.lead else self._settings.max_tokens
        if (room := self._limit - len(ids)) < min(wanted, _VERDICT_TOKENS):
            raise NoVerdictError(f"the prompt has {len(ids)} tokens, in a context of {self._limit}")
        request = Request(
            trajectory_id=f"judge/{seed}",
            prompt_ids=ids,
            max_tokens=min(wanted, room),
            stop_ids=chat.stop_ids,
            seed=seed,
            distribution=Distribution(temperature=self._settings.temperature),
            alternatives=TOP_LOGPROBS if question.wants_odds else 0,
        )
        async with self._semaphore:
            completion = await self._engine.generate(request)
            self._engine.forget(request.trajectory_id)
        self._usage.update(calls=1, prompt_tokens=len(ids), reply_tokens=len(completion.token_ids))
        written = chat.without_stop(completion.token_ids)
        has_stopped = len(written) < len(completion.token_ids)
        tokens = digit_tokens(
            (chat.decode([token]), [(chat.decode([i]), logprob) for i, logprob in others.items()])
            for token, others in zip(written, completion.alternatives, strict=False)
        )
        text = question.lead + chat.decode(written) if question.lead else conversation.read(written)
        return Reply(text, not has_stopped and not question.lead, tokens)

    async def close(self) -> None:
        await self._engine.close()
