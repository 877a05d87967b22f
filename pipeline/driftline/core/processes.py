"""Spreads work on Python objects over the cores, which threads cannot do.

The processes are forked. A fresh interpreter would take longer to import the libraries than most
such work takes, and would run a user's script again if it lacks a `__main__` guard.
"""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from pathlib import Path
from typing import Any

from driftline.core.concurrency import Item, Result, usable_cores
from driftline.core.errors import DriftlineError
from driftline.core.overlap import in_order

_MAX_PROCESSES = 8
"""More would mostly wait for the process that deals out the items."""
_MAX_TEXT_AT_ONCE = 64 * 2**20
"""Work holds its text several times over, so this many bytes take about 500 MB."""
_WORTH_FORKING = 8
"""Fewer items than this are done in the calling process."""

_work: Callable[[Any], Any]
"""In a forked process, its function. It is inherited, so it need not be picklable."""


def in_processes(
    work: Callable[[Item], Result], items: Iterable[Item], text_bytes: int = 0
) -> Generator[Result]:
    """Like `map`, and errors too come in the items' order. Only a few items are read ahead.

    The first item is done here, so that the processes inherit whatever `work` imports or caches.
    `work` must not use Polars or DuckDB, whose threads a fork leaves behind. `text_bytes` is
    the size of the largest item's data: the larger it is, the fewer processes there are.
    """
    failures: list[Exception] = []
    rest = _until_failure(items, failures)
    first = list(islice(rest, _WORTH_FORKING))
    is_short, rest = len(first) < _WORTH_FORKING, chain(iter(first), rest)
    del first
    # Two for each core, so that one works while the other waits for the disk.
    count = min(2 * len(usable_cores()), _MAX_PROCESSES, _MAX_TEXT_AT_ONCE // max(1, text_bytes))
    if is_short or count < 2 or not _may_fork():
        yield from map(work, rest)
    else:
        yield work(next(rest))
        yield from _in_pool(count, work, rest)
    if failures:
        raise failures[0]


def _may_fork() -> bool:
    # A daemon, such as a task queue's worker, may not have children. And the child of a thread
    # would wait for ever for a lock that the main thread holds, as it does while it reads input.
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and not multiprocessing.current_process().daemon


def _until_failure(items: Iterable[Item], failures: list[Exception]) -> Iterator[Item]:
    try:
        yield from items
    except Exception as error:
        failures.append(error)


def _in_pool(count: int, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start, (work,))
    try:
        yield from in_order((pool.submit(_do, item) for item in items), 2 * count + 1)
    except BrokenProcessPool as error:
        raise DriftlineError(
            "One of the stage's processes was killed, perhaps for lack of memory. Finished work is "
            "kept: run again to resume."
        ) from error
    finally:
        started = list(pool._processes.values())
        pool.shutdown(cancel_futures=True)
        for process in started:  # after a fork that failed, the pool forgets the earlier ones
            process.kill()


def _start(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    gc.freeze()  # a collection would touch, and so copy, all the memory that was inherited
    gc.set_threshold(50_000)  # rows are many small objects, and hardly ever form a cycle
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    # The pool ends the others this way when one dies, and a handler's SystemExit would be caught.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    die_with_parent()


def _do(item: Any) -> Any:
    return _work(item)


def die_with_parent() -> None:
    """Makes a process that `multiprocessing` started end as soon as its parent does."""
    parent = multiprocessing.parent_process()
    assert parent

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def import_path() -> str:
    """The PYTHONPATH with which a new interpreter finds the same modules, plug-ins included."""
    return os.pathsep.join(entry or str(Path.cwd()) for entry in sys.path)
