"""Worker processes for math-verify.

Its own timeout needs the main thread and cannot stop one long big-number operation, so each
question goes to a process that can be killed.
"""

import atexit
import json
import os
import queue
import select
import sys
from collections.abc import Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

from driftline.core.records import Status

_COMMAND = (sys.executable, "-P", Path(__file__).with_name("worker.py"))
"""The worker is run by path, so that it spends no time or memory on importing the package."""
_START_SECONDS = 120
_MAX_WORKERS = 8


class WorkerError(Exception):
    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status


class Pool:
    """A thread-safe set of workers. The most recently used goes first, so few ever start."""

    def __init__(self, size: int) -> None:
        self._idle = queue.LifoQueue[Popen[bytes] | None]()
        for _ in range(size):
            self._idle.put(None)  # a worker starts on first use, and again after it has been killed

    def ask(self, question: str, arguments: Sequence[str], timeout: float) -> bool:
        """Calls the function named `question` in `driftline.scorers.math.worker`."""
        worker = self._idle.get()
        try:
            if worker is None or worker.poll() is not None:
                _stop(worker)
                worker = Popen(_COMMAND, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, bufsize=0)
                _read_line(worker, _START_SECONDS)  # importing sympy must not count against answers
            assert worker.stdin
            worker.stdin.write(json.dumps([question, arguments, timeout]).encode() + b"\n")
            reply = json.loads(_read_line(worker, timeout))
        except BaseException:
            _stop(worker)
            raise
        finally:
            self._idle.put(worker)
        if isinstance(reply, str):
            raise WorkerError("error", f"math-verify failed with {reply}")
        return bool(reply)

    def stop(self) -> None:
        for worker in list(self._idle.queue):
            _stop(worker)


def _stop(worker: Popen[bytes] | None) -> None:
    if worker:
        with worker:  # closes its pipes, and waits for it
            worker.kill()


def _read_line(worker: Popen[bytes], timeout: float) -> bytes:
    assert worker.stdout
    poller = select.poll()
    poller.register(worker.stdout, select.POLLIN)
    if not poller.poll(timeout * 1000):
        raise WorkerError("timeout", f"math-verify took more than {timeout:g} s")
    if line := worker.stdout.readline():
        return line
    raise WorkerError("error", f"math-verify's process ended with status {worker.wait()}")


POOL = Pool(min(os.cpu_count() or 1, _MAX_WORKERS))
atexit.register(POOL.stop)
