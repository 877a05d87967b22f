"""Runs work concurrently, and returns the results in the order of the inputs."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def usable_cores() -> list[int]:
    """The cores that this process may run on. macOS has no affinity, so there it is all of them."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch


def in_threads(count: int, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(work, items))


async def together(work: Iterable[Awaitable[Result]]) -> list[Result]:
    """Like `gather`, but the first failure also cancels the rest."""
    running = [asyncio.ensure_future(item) for item in work]
    try:
        return await asyncio.gather(*running)
    except BaseException:
        for item in running:
            item.cancel()
        await asyncio.wait(running)
        raise
