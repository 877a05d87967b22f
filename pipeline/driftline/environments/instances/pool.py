"""Lends out places for live instances, up to the environment's `max_instances`."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from driftline.core.errors import one_line
from driftline.environments import EnvironmentFailedError
from driftline.environments.instances import StatefulEnvironment
from driftline.environments.instances.driver import Driver
from driftline.environments.instances.processes import Host, InstanceProcess

Call = Callable[..., Awaitable[Any]]
"""Calls a method of one `Driver`, by its name. Any fault raises EnvironmentFailedError."""


class InstancePool:
    def __init__(self, environment: StatefulEnvironment) -> None:
        self._environment = environment
        self._places = asyncio.Semaphore(environment.max_instances)
        self._host: Host | None = None
        self._idle: list[InstanceProcess] = []

    @asynccontextmanager
    async def lend(self) -> AsyncIterator[Call]:
        """A driver with no instance yet. Whatever it opens is closed on the way out."""
        isolated = self._environment.is_isolated
        async with self._places, self._in_a_process() if isolated else self._here() as call:
            yield call

    def close(self) -> None:
        for process in self._idle:
            process.end()
        if self._host:
            self._host.close()

    @asynccontextmanager
    async def _here(self) -> AsyncIterator[Call]:
        driver = Driver(self._environment)

        async def call(method: str, *arguments: object) -> Any:
            try:
                return await asyncio.to_thread(getattr(driver, method), *arguments)
            except Exception as error:
                raise EnvironmentFailedError(one_line(error)) from error

        try:
            yield call
        finally:
            driver.close()

    @asynccontextmanager
    async def _in_a_process(self) -> AsyncIterator[Call]:
        if self._host is None:
            self._host = Host(self._environment)
            self._ready = asyncio.ensure_future(self._host.ready())
        await self._ready
        process = self._idle.pop() if self._idle else await self._host.fork()
        is_sound = True

        async def call(method: str, *arguments: object) -> Any:
            nonlocal is_sound
            is_sound = False
            result = await process.call(method, *arguments)
            is_sound = True
            return result

        try:
            yield call
            if is_sound:
                with suppress(EnvironmentFailedError):  # the trajectory is complete all the same
                    await call("close")
        except BaseException:
            is_sound = False
            raise
        finally:
            if is_sound and self._environment.reuse_processes:
                self._idle.append(process)
            else:
                process.end()
