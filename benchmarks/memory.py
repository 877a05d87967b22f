"""The peak memory of a process together with its children."""

import threading
from contextlib import suppress

import psutil

from benchmarks.harness import Figures, Side, measured

_INTERVAL_SECONDS = 1
"""A sample takes about 20 ms of a core."""


def with_children(side: Side) -> Figures:
    """Like `measured`, but `peak_gb` also counts child processes, which are sampled meanwhile."""
    totals, is_over = [0], threading.Event()

    def watch() -> None:
        own = psutil.Process()
        while not is_over.wait(_INTERVAL_SECONDS):
            with suppress(psutil.Error):  # a child has just ended
                # Forks share pages, and the sum of their PSS counts each of those once.
                family = [own, *own.children(recursive=True)]
                totals.append(sum(process.memory_full_info().pss for process in family))

    (watcher := threading.Thread(target=watch)).start()
    try:
        figures = measured(side)
    finally:
        is_over.set()
        watcher.join()
    return figures | {"peak_gb": max(figures["peak_gb"], max(totals) / 1e9)}
