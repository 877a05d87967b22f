"""What the judges share: asking a model each question once, and reading the verdict it gives."""

import asyncio
import json
from abc import abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from driftline.core.hashing import digest, seed_from
from driftline.core.records import Message
from driftline.models.chat import Chat
from driftline.scorers.base import Scored, Scoring
from driftline.scorers.cases import Case
from driftline.scorers.judges.asking import NoVerdictError, Question, Reply, Respondent
from driftline.scorers.judges.hosted import Hosted
from driftline.scorers.judges.settings import ChatModel, JudgeModel
from driftline.scorers.judges.verdicts import VerdictForm
from driftline.store.files import write_text
from driftline.store.jobs import Store
from driftline.store.lookups import Lookups

T = TypeVar("T")

_DECIDE_A_REPLY = ("temperature", "max_tokens", "request", "sampler", "max_context")


class Judge(JudgeModel):
    explain: bool = True

    @abstractmethod
    async def judge(self, bench: "JudgeSession", cases: Sequence[Case]) -> Scored: ...

    @contextmanager
    def scoring(self, store: Store, usage: Counter[str]) -> Iterator[Scoring]:
        bench = JudgeSession(self, store, usage)
        with asyncio.Runner() as loop:  # an engine belongs to the event loop that started it
            try:
                yield lambda cases: loop.run(self.judge(bench.for_new_batch(), cases))
            finally:
                loop.run(bench.close())

    def warn_if_unreachable(self) -> None:
        if self.base_url:
            from driftline.scorers.judges.endpoint import Endpoint

            asyncio.run(Endpoint(self, Counter()).greet())

    def question(
        self,
        text: str,
        form: VerdictForm,
        earlier: Sequence[Message] = (),
        wants_odds: bool = False,
    ) -> Question:
        """All in user messages, since some templates take no system message."""
        ask = "Give your reasons briefly, and then a last line" if self.explain else "Give one line"
        content = f"{text}\n\n{ask} with only your verdict. {form.description}"
        lead = "" if self.explain else form.lead
        return Question([*earlier, Message(role="user", content=content)], lead, wants_odds)


class JudgeSession:
    """A judge's model behind the store's cache of replies. It starts at the first miss."""

    def __init__(self, judge: Judge, store: Store, usage: Counter[str]) -> None:
        self._judge, self._store, self._usage = judge, store, usage
        settings = judge.identity()
        self._model = [judge.model_identity(store.lookups), *map(settings.get, _DECIDE_A_REPLY)]
        self._respondent: Awaitable[Respondent] | None = None
        self._asked: dict[str, Awaitable[Reply]] = {}

    def for_new_batch(self) -> "JudgeSession":
        self._asked.clear()
        return self

    async def ask(self, question: Question, read: Callable[[Reply], T]) -> T:
        """Raises NoVerdictError. The cache holds raw replies, so a better reader calls nobody."""
        key = digest(self._model, vars(question))
        file = self._store.root / "replies" / key[:2] / f"{key}.json"
        if key not in self._asked:
            # A stored reply that cannot be read was a failure, and deserves another try.
            with suppress(OSError, ValueError, TypeError, NoVerdictError):
                found = read(Reply(**json.loads(file.read_bytes())))
                self._usage["calls_saved"] += 1
                return found
            self._asked[key] = asyncio.ensure_future(self._call(question, key, file))
        else:
            self._usage["calls_saved"] += 1
        return read(await self._asked[key])

    async def close(self) -> None:
        with suppress(Exception):  # if it never started, that error is already on its way
            if self._respondent:
                await (await self._respondent).close()

    async def _call(self, question: Question, key: str, file: Path) -> Reply:
        if self._respondent is None:
            starting = start_model(self._judge, self._store.lookups, self._usage)
            self._respondent = asyncio.ensure_future(starting)
        # A second try at a temperature above 0 must not repeat the first.
        seed = seed_from(key, file.read_bytes().hex() if file.is_file() else None)
        reply = await (await self._respondent).answer(question, seed)
        write_text(file, json.dumps(vars(reply)))
        return reply


async def start_model(settings: ChatModel, lookups: Lookups, usage: Counter[str]) -> Respondent:
    if settings.base_url:
        from driftline.scorers.judges.endpoint import Endpoint

        return Endpoint(settings, usage)
    policy = settings.pinned(lookups)
    chat = Chat.load(policy)
    return Hosted(settings, chat, await settings.sampler.start(policy, chat.context_limit), usage)
