"""The environment's side of one stretch of a dialogue, with or without a live instance."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Protocol

from driftline.core.errors import DriftlineError, one_line
from driftline.core.records import Task, Turn
from driftline.environments import (
    Environment,
    EnvironmentFailedError,
    Response,
    opening_context,
)
from driftline.environments.instances import StatefulEnvironment
from driftline.environments.instances.driver import Copy, Opening
from driftline.environments.instances.pool import Call, InstancePool
from driftline.rollouts.states import DialogueState


class Episode(Protocol):
    async def open(self, task: Task) -> tuple[Opening, Copy]: ...

    async def respond(self, state: DialogueState, turn: Turn) -> tuple[Response, Copy]:
        """The response to a turn that was taken in `state`."""


class Episodes:
    """Holds the threads and the instances of one runner."""

    def __init__(self, threads: int | None, *, keeps_copies: bool) -> None:
        self._threads, self._keeps_copies = ThreadPoolExecutor(threads), keeps_copies
        self._pool: InstancePool | None = None

    @asynccontextmanager
    async def of(self, environment: Environment) -> AsyncIterator[Episode]:
        if not environment.has_state:
            yield _Stateless(environment, self._threads)
            return
        assert isinstance(environment, StatefulEnvironment)
        self._pool = self._pool or InstancePool(environment)
        async with self._pool.lend() as call:
            yield _Live(call, self._keeps_copies)

    def close(self) -> None:
        if self._pool:
            self._pool.close()


class _Stateless:
    def __init__(self, environment: Environment, threads: ThreadPoolExecutor) -> None:
        self._environment, self._threads = environment, threads

    async def open(self, task: Task) -> tuple[Opening, Copy]:
        return Opening(opening_context(self._environment, task)), None

    async def respond(self, state: DialogueState, turn: Turn) -> tuple[Response, Copy]:
        try:
            call = self._threads.submit(self._environment.respond, state.task, (*state.turns, turn))
            return await asyncio.wrap_future(call), None
        except Exception as error:
            raise DriftlineError(
                f"The environment failed on task {state.task.task_id} ({one_line(error)}). Mend it "
                "and run again."
            ) from error


class _Live:
    """One instance. A branch's starts from a copy, or else from one replay of its history."""

    def __init__(self, call: Call, keeps_copies: bool) -> None:
        self._call, self._keeps_copies = call, keeps_copies
        self._is_open = False

    async def open(self, task: Task) -> tuple[Opening, Copy]:
        self._is_open = True
        opened: tuple[Opening, Copy] = await self._call("open", task, self._keeps_copies)
        return opened

    async def respond(self, state: DialogueState, turn: Turn) -> tuple[Response, Copy]:
        if not self._is_open:
            self._is_open = True
            await (self._call("load", state.copy) if state.copy else self._replay(state))
        stepped: tuple[Response, Copy] = await self._call("step", turn, self._keeps_copies)
        return stepped

    async def _replay(self, end: DialogueState) -> None:
        for state in reversed(list(end.lineage())):
            if state.turns:
                turn = replace(state.turns[-1], tool_status=None)  # as it was first given
                heard, _ = await self._call("step", turn, False)
            else:
                heard, _ = await self._call("open", state.task, False)
            if heard != state.heard:
                what = f"response to turn {len(state.turns)}" if state.turns else "opening"
                raise EnvironmentFailedError(
                    f"its {what} was different when replayed for a branch. It must draw only on "
                    "its seed, or be one that can be copied"
                )
