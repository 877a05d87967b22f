"""The `teacher` environment: a model that sees the solution answers a wrong turn with a hint."""

import asyncio
from collections import Counter
from dataclasses import replace
from typing import Any

from pydantic import Field

from driftline.core.hashing import seed_from
from driftline.core.records import Message, Task, without_reasoning
from driftline.derive.statistics import ngrams
from driftline.environments import FeedbackRequest, Response
from driftline.environments.partners.base import AskPartner, PartnerEnvironment
from driftline.environments.retry import Retry
from driftline.scorers.columns import column, problem_in
from driftline.scorers.judges.fences import FencedTexts, reference
from driftline.scorers.words import words
from driftline.sources.templates import as_text

_QUOTE_WORDS = 5
"""A hint quotes the solution if it shares an n-gram this long that the prompt lacks."""


class Teacher(PartnerEnvironment, Retry):
    solution: str | None = None
    redraws: int = Field(default=2, ge=0)
    instructions: str = (
        "You are a teacher, and the student's last answer is wrong. Speak to the student, and give "
        "one short hint that helps them find their mistake. Do not state the answer, and do not "
        "quote the solution."
    )

    async def write_feedback(self, ask: AskPartner, request: FeedbackRequest) -> Response:
        task, events = request.task, Counter[str]()
        question = [Message(role="user", content=self._question(request))]
        for attempt in range(1 + self.redraws):
            reply = await ask(question, seed_from(request.seed, "hint", attempt))
            events["partner_replies_cut"] += reply.is_cut_off
            if not (hint := reply.text):
                events["hints_empty"] += 1
            elif await asyncio.to_thread(self.leaks, task, hint):
                events["hints_leaked"] += 1
            else:
                feedback = [Message(role="user", content=f"{self.feedback}\n\n{hint}")]
                return replace(
                    request.response, feedback=feedback, events=events | {"hints_given": 1}
                )
        return replace(request.response, events=events | {"hints_withheld": 1})

    def leaks(self, task: Task, hint: str) -> bool:
        solution = words(self._solution(task))
        size = min(_QUOTE_WORDS, len(solution))
        private = set(ngrams(solution, size)) - set(ngrams(words(task.prompt), size))
        is_quoted = bool(solution) and not private.isdisjoint(ngrams(words(hint), size))
        return is_quoted or self.verifier.reveals(task, hint)

    def without_feedback(self) -> Retry:
        kept = {name: getattr(self, name) for name in ("verifier", "feedback", "max_turns")}
        return Retry(kind="retry", **kept)

    def gold_problem(self, task: Task) -> str | None:
        return super().gold_problem(task) or problem_in(lambda: self._solution(task))

    def columns_read(self, task: Task) -> Any:
        return [super().columns_read(task), self._solution(task)]

    def _solution(self, task: Task) -> str:
        return as_text(column(task, "solution", self.solution, "solution", "rationale"))

    def _question(self, request: FeedbackRequest) -> str:
        seen = [
            Message(role=message["role"], content=without_reasoning(message["content"]))
            if message["role"] == "assistant"
            else message
            for message in request.messages
        ]
        task = request.task
        private = {"answer": reference(task.answer), "solution": reference(self._solution(task))}
        return f"{FencedTexts((), dialogue=seen, **private)}\n\n{self.instructions}"
