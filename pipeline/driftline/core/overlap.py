"""Keeps several batches in flight, so that an engine or endpoint never waits for the next."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import islice

from driftline.core.concurrency import Item, Result

_LOOKAHEAD = 8
"""For each thread, how many results may wait behind an earlier one that is slow."""
_POLL_SECONDS = 0.1


def batches_to_fill(slots: int, batch_size: float) -> int:
    """How many batches to run at once: twice what fills the slots, to cover stragglers."""
    return 2 * math.ceil(slots / batch_size)


def overlapped(
    count: int, work: Callable[[Item], Result], items: Iterable[Item]
) -> Generator[Result]:
    """Like `map`, lazy and in order, with `count` items being worked on at a time.

    Closing it does not wait for work in progress, which ends with the engine that it uses.
    """
    if count == 1:
        yield from map(work, items)
        return
    threads = ThreadPoolExecutor(count)
    try:
        yield from in_order((threads.submit(work, item) for item in items), _LOOKAHEAD * count)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def in_order(submitted: Iterator[Future[Result]], ahead: int) -> Iterator[Result]:
    """The results of work that is submitted lazily, at most `ahead` items before it is wanted."""
    pending = deque(islice(submitted, ahead))
    while pending:
        yield result_of(pending.popleft())
        pending += islice(submitted, 1)


def result_of(future: Future[Result]) -> Result:
    """Polls, since polars' SIGINT handler restarts a plain wait, which would mute Ctrl-C."""
    while not future.done():
        wait([future], _POLL_SECONDS)
    return future.result()
