"""Starts a chat model when it is first needed, and asks it each question only once."""

import asyncio
import json
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from anyio.from_thread import start_blocking_portal

from driftline.core.concurrency import Item
from driftline.core.errors import DriftlineError
from driftline.core.hashing import digest, seed_from
from driftline.core.overlap import result_of
from driftline.core.secrets import without_credentials
from driftline.models.chat import Chat
from driftline.scorers.judges.asking import ChatClient, NoVerdictError, Question, Reply
from driftline.scorers.judges.hosted import Hosted
from driftline.scorers.judges.remote import Remote
from driftline.scorers.judges.settings import ChatModel
from driftline.store.files import write_text
from driftline.store.jobs import Store
from driftline.store.lookups import Lookups

T = TypeVar("T")

_CACHE_KEY_SETTINGS = ("temperature", "max_tokens", "request", "sampler", "max_context")


class JudgeSession:
    """Asks the questions of one batch, each only once and through the store's reply cache."""

    def __init__(self, model: "CachedModel") -> None:
        self._model = model
        self._asked: dict[Path, asyncio.Task[Reply]] = {}

    async def ask(self, question: Question, read: Callable[[Reply], T]) -> T:
        """Asks and parses, or raises NoVerdictError. Replies are cached raw, before parsing."""
        model = self._model
        file = model.file_of(question)
        if file not in self._asked:
            # A stored reply that cannot be read was a failure, and deserves another try.
            with suppress(OSError, ValueError, TypeError, NoVerdictError):
                found = read(Reply(**json.loads(file.read_bytes())))
                model.usage["calls_saved"] += 1
                return found
            self._asked[file] = model.call(question, file)
        else:
            model.usage["calls_saved"] += 1
        return read(await model.reply_to(self._asked[file]))


class CachedModel:
    """A chat model, which starts at the first call, and the calls that all batches share."""

    def __init__(self, judge: ChatModel, store: Store, usage: Counter[str]) -> None:
        self._judge, self._store, self.usage = judge, store, usage
        settings = without_credentials(judge.identity())
        self._name = [judge.model_identity(store.lookups), *map(settings.get, _CACHE_KEY_SETTINGS)]
        self._client: Awaitable[ChatClient] | None = None
        self._in_flight: dict[Path, asyncio.Task[Reply]] = {}
        self._failure: Exception | None = None

    def file_of(self, question: Question) -> Path:
        key = digest(self._name, vars(question))
        return self._store.root / "replies" / key[:2] / f"{key}.json"

    def call(self, question: Question, file: Path) -> asyncio.Task[Reply]:
        """Starts a call that stores its reply in `file`, or joins another batch's."""
        if self._failure:
            raise self._failure
        if file in self._in_flight:
            self.usage["calls_saved"] += 1
        else:
            self._in_flight[file] = asyncio.create_task(self._call(question, file))
        return self._in_flight[file]

    async def reply_to(self, call: asyncio.Task[Reply]) -> Reply:
        try:
            return await asyncio.shield(call)
        except asyncio.CancelledError:
            if self._failure:
                raise self._failure from self._failure.__cause__
            raise

    async def close(self) -> None:
        self._stop(DriftlineError("The judge has been closed."))
        with suppress(Exception):  # if it never started, that error is already being raised
            if self._client:
                await (await self._client).close()

    async def _call(self, question: Question, file: Path) -> Reply:
        if self._client is None:
            starting = start_model(self._judge, self._store.lookups, self.usage)
            self._client = asyncio.ensure_future(starting)
        try:
            # A second try at a temperature above 0 must not repeat the first.
            seed = seed_from(file.stem, file.read_bytes().hex() if file.is_file() else None)
            reply = await (await asyncio.shield(self._client)).answer(question, seed)
            write_text(file, json.dumps(vars(reply)))
        except Exception as error:
            if not isinstance(error, NoVerdictError):
                self._stop(error)
            raise
        finally:
            del self._in_flight[file]
        return reply

    def _stop(self, failure: Exception) -> None:
        """Ends every batch with this error, so that none goes on paying for calls."""
        self._failure = self._failure or failure
        for call in self._in_flight.values():
            call.cancel()


@contextmanager
def in_sessions(
    settings: ChatModel,
    store: Store,
    usage: Counter[str],
    work: Callable[[JudgeSession, Item], Awaitable[T]],
) -> Iterator[Callable[[Item], T]]:
    """Yields a function that does `work` on one batch, in a session of its own, from any thread."""
    model = CachedModel(settings, store, usage)
    with start_blocking_portal() as loop:
        try:
            yield lambda batch: result_of(loop.start_task_soon(work, JudgeSession(model), batch))
        finally:
            loop.call(model.close)


async def start_model(settings: ChatModel, lookups: Lookups, usage: Counter[str]) -> ChatClient:
    if settings.base_url:
        return Remote(settings, usage)
    policy = settings.pinned(lookups)
    chat = Chat.load(policy)
    return Hosted(settings, chat, await settings.sampler.start(policy, chat.context_limit), usage)
