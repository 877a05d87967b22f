"""The `requirements` environment: a user with a hidden list raises what the draft still lacks."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from pydantic import Field, ValidationError

from driftline.core.concurrency import together
from driftline.core.errors import suggest
from driftline.core.hashing import seed_from
from driftline.core.records import Message, Task, Turn, without_reasoning
from driftline.core.spec import Spec
from driftline.environments import (
    EnvironmentFailedError,
    FeedbackModel,
    FeedbackRequest,
    Response,
    saying,
)
from driftline.environments.partners.base import AskPartner, Partner, PartnerEnvironment, going_on
from driftline.scorers import AnyVerifier
from driftline.scorers.base import Verifier, judge, verify_yes_or_no
from driftline.scorers.columns import column, problem_in
from driftline.scorers.judges.fences import FencedTexts
from driftline.scorers.pattern import Pattern
from driftline.sources.templates import parse_cell, without_nulls
from driftline.store.lookups import Lookups

_QUESTION = "Does the reply meet this requirement? {}\nAnswer yes or no."


class Requirement(Spec):
    shorthand = "text"

    text: str = Field(min_length=1)
    pattern: str | None = None
    verifier: str | None = None


class RequirementsJudge(Partner):
    temperature: float = Field(default=0.0, ge=0, le=2)


class Requirements(PartnerEnvironment):
    """A turn's reward is its change in the share that is met, so their sum is the final share."""

    gives_rewards: ClassVar[bool] = True
    reads_whole_task: ClassVar[bool] = True
    judges_with_its_model: ClassVar[bool] = True

    partner: RequirementsJudge | None = None  # type: ignore[assignment]
    requirements: str | None = None
    verifiers: dict[str, AnyVerifier] = {}
    raised: int = Field(default=1, ge=1)
    feedback: str = "Please write it again, and also see to this:"
    max_turns: int = Field(default=5, ge=1)

    def respond(self, task: Task, turns: Sequence[Turn]) -> Response:
        return going_on(turns[-1], self.feedback)

    async def write_feedback(self, ask: AskPartner | None, request: FeedbackRequest) -> Response:
        if request.response.end_reason:
            return request.response
        wanted = self._of(request.task)
        met = await together(self._is_met(ask, request, one) for one in wanted)
        before = [mark == "1" for mark in request.state_key or "0" * len(wanted)]
        unmet = [one.text for one, is_met in zip(wanted, met, strict=True) if not is_met]
        text = "\n- ".join([self.feedback, *unmet[: self.raised]])
        forgotten = sum(old and not new for old, new in zip(before, met, strict=True))
        return replace(
            saying(text) if unmet else Response(end_reason="solved"),
            reward=(sum(met) - sum(before)) / len(wanted),
            state_key="".join(str(int(is_met)) for is_met in met),
            events={"requirements_to_keep": sum(before), "requirements_forgotten": forgotten},
        )

    def gold_problem(self, task: Task) -> str | None:
        return problem_in(lambda: [self._verifier_of(one) for one in self._of(task)])

    def contents(self, lookups: Lookups) -> dict[str, Any]:
        return super().contents(lookups) if self.partner else self.identity()

    def check_setup(self, lookups: Lookups) -> None:
        for part in filter(None, (self.partner, *self.verifiers.values())):
            part.check_setup(lookups)

    @asynccontextmanager
    async def started(self, lookups: Lookups) -> AsyncIterator[FeedbackModel]:
        if self.partner is None:
            yield partial(self.write_feedback, None)
        else:
            async with super().started(lookups) as feedback_model:
                yield feedback_model

    def _of(self, task: Task) -> list[Requirement]:
        given = parse_cell(column(task, "requirements", self.requirements, "requirements"))
        given = given.strip().splitlines() if isinstance(given, str) else given
        if not (given and isinstance(given, list)):
            raise ValueError("it has no list of requirements. Name it in the environment")
        try:
            return [Requirement.model_validate(without_nulls(one)) for one in given if one != ""]
        except ValidationError as error:
            raise ValueError(f"a requirement is unreadable: {error.errors()[0]['msg']}") from error

    def _verifier_of(self, requirement: Requirement) -> Verifier | None:
        if requirement.pattern:
            return Pattern(kind="regex", pattern=requirement.pattern)
        if (name := requirement.verifier) and name not in self.verifiers:
            raise ValueError(
                f"`verifiers` has none named '{name}'. {suggest(name, self.verifiers)}"
            )
        if not (name or self.partner):
            raise ValueError(f"'{requirement.text}' needs a pattern, a verifier or a partner")
        return self.verifiers[name] if name else None

    async def _is_met(
        self, ask: AskPartner | None, request: FeedbackRequest, requirement: Requirement
    ) -> bool:
        task, turn = request.task, request.turns[-1]
        if verifier := self._verifier_of(requirement):
            verdict = await asyncio.to_thread(judge, verifier, task, turn)
            if verdict.value is None:
                raise EnvironmentFailedError(f"a requirement's verifier failed ({verdict.detail})")
            return verifier.passes(verdict)
        assert ask
        draft = Message(role="assistant", content=without_reasoning(turn.reply))
        shown = FencedTexts((), request=task.opening, reply=[draft])
        question = Message(role="user", content=f"{shown}\n\n{_QUESTION.format(requirement.text)}")
        reply = await ask([question], seed_from(request.seed, requirement.text))
        verdict = verify_yes_or_no(replace(task, answer="yes"), reply.text)
        if verdict.status != "ok":
            raise EnvironmentFailedError(f"the judge said neither yes nor no: {reply.text[:100]!r}")
        return verdict.correct
