"""The base class of LLM judges."""

import asyncio
from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager

from driftline.core.overlap import batches_to_fill
from driftline.core.records import Message
from driftline.models.endpoint import Endpoint
from driftline.scorers.base import Scored, Scoring
from driftline.scorers.cases import Case
from driftline.scorers.judges.asking import Question
from driftline.scorers.judges.cache import JudgeSession, in_sessions
from driftline.scorers.judges.settings import ChatModel, ModelScorer
from driftline.scorers.judges.verdicts import VerdictParser
from driftline.store.jobs import Store

_MAX_BATCHES = 64


class Judge(ChatModel, ModelScorer):
    explain: bool = True

    @property
    def holds_model(self) -> bool:
        return self.base_url is None

    @property
    def gpus_per_replica(self) -> int:
        return self.gpus

    @abstractmethod
    async def judge(self, session: JudgeSession, cases: Sequence[Case]) -> Scored: ...

    def scoring(self, store: Store, usage: Counter[str]) -> AbstractContextManager[Scoring]:
        return in_sessions(self, store, usage, self.judge)

    def batches_at_once(self, cases_each: int) -> int:
        slots = self.concurrency if self.base_url else self.sampler.most_in_flight
        return min(batches_to_fill(slots, max(1, cases_each)), _MAX_BATCHES)

    def warn_if_unreachable(self) -> None:
        if self.base_url:
            asyncio.run(Endpoint(self, self.model).ping())

    def question(
        self,
        text: str,
        parser: VerdictParser,
        earlier: Sequence[Message] = (),
        wants_odds: bool = False,
    ) -> Question:
        """Builds a question with no system message, since some chat templates accept none."""
        ask = "Give your reasons briefly, and then a last line" if self.explain else "Give one line"
        content = f"{text}\n\n{ask} with only your verdict. {parser.description}"
        lead = "" if self.explain else parser.lead
        return Question([*earlier, Message(role="user", content=content)], lead, wants_odds)
