"""The base class of LLM judges, and the cache that lets them ask each question only once."""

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
from driftline.scorers.judges.asking import ChatClient, NoVerdictError, Question, Reply
from driftline.scorers.judges.hosted import Hosted
from driftline.scorers.judges.settings import ChatModel, ModelScorer
from driftline.scorers.judges.verdicts import VerdictParser
from driftline.store.files import write_text
from driftline.store.jobs import Store
from driftline.store.lookups import Lookups

T = TypeVar("T")

_CACHE_KEY_SETTINGS = ("temperature", "max_tokens", "request", "sampler", "max_context")


class Judge(ChatModel, ModelScorer):
    explain: bool = True

    @property
    def holds_model(self) -> bool:
        return self.base_url is None

    @property
    def gpus_per_replica(self) -> int:
        return self.sampler.gpus_per_replica if self.holds_model else 0

    @abstractmethod
    async def judge(self, session: "JudgeSession", cases: Sequence[Case]) -> Scored: ...

    @contextmanager
    def scoring(self, store: Store, usage: Counter[str]) -> Iterator[Scoring]:
        session = JudgeSession(self, store, usage)
        with asyncio.Runner() as loop:  # an engine belongs to the event loop that started it
            try:
                yield lambda cases: loop.run(self.judge(session.for_new_batch(), cases))
            finally:
                loop.run(session.close())

    def warn_if_unreachable(self) -> None:
        if self.base_url:
            from driftline.scorers.judges.endpoint import Endpoint

            asyncio.run(Endpoint(self, Counter()).ping())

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


class JudgeSession:
    """Asks a judge's model through the store's reply cache. The model starts at the first miss."""

    def __init__(self, judge: Judge, store: Store, usage: Counter[str]) -> None:
        self._judge, self._store, self._usage = judge, store, usage
        settings = judge.identity()
        self._model = [judge.model_identity(store.lookups), *map(settings.get, _CACHE_KEY_SETTINGS)]
        self._client: Awaitable[ChatClient] | None = None
        self._asked: dict[str, Awaitable[Reply]] = {}

    def for_new_batch(self) -> "JudgeSession":
        self._asked.clear()
        return self

    async def ask(self, question: Question, read: Callable[[Reply], T]) -> T:
        """Asks and parses, or raises NoVerdictError. Replies are cached raw, before parsing."""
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
        with suppress(Exception):  # if it never started, that error is already being raised
            if self._client:
                await (await self._client).close()

    async def _call(self, question: Question, key: str, file: Path) -> Reply:
        if self._client is None:
            starting = start_model(self._judge, self._store.lookups, self._usage)
            self._client = asyncio.ensure_future(starting)
        # A second try at a temperature above 0 must not repeat the first.
        seed = seed_from(key, file.read_bytes().hex() if file.is_file() else None)
        reply = await (await self._client).answer(question, seed)
        write_text(file, json.dumps(vars(reply)))
        return reply


async def start_model(settings: ChatModel, lookups: Lookups, usage: Counter[str]) -> ChatClient:
    if settings.base_url:
        from driftline.scorers.judges.endpoint import Endpoint

        return Endpoint(settings, usage)
    policy = settings.pinned(lookups)
    chat = Chat.load(policy)
    return Hosted(settings, chat, await settings.sampler.start(policy, chat.context_limit), usage)
