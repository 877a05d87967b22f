"""Processes that answer questions, for libraries that cannot be stopped in time from within.

A signal needs the main thread and cannot end one long operation, such as a product of big numbers
or a pattern that backtracks. A process can be killed.
"""

import atexit
import json
import math
import queue
import resource
import select
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import Any, Literal

from driftline.core.concurrency import usable_cores

_START_SECONDS = 120
_MAX_WORKERS = 8
_MEMORY_BYTES = 2 * 2**30


class WorkerError(Exception):
    def __init__(self, status: Literal["timeout", "error"], message: str) -> None:
        super().__init__(message)
        self.status = status


class Pool:
    """A thread-safe set of workers. The most recently used goes first, so few ever start."""

    def __init__(self, script: Path, library: str) -> None:
        """`script` calls `serve`. It is run by path, so that it imports only what it needs."""
        self._command, self._library = (sys.executable, "-P", script), library
        self._idle = queue.LifoQueue[Popen[bytes] | None]()
        for _ in range(min(len(usable_cores()), _MAX_WORKERS)):
            self._idle.put(None)  # a worker starts on first use, and again after it has been killed
        atexit.register(self.stop)

    def ask(self, question: str, arguments: Sequence[Any], timeout: float) -> Any:
        """Calls the script's function of that name. Arguments and result are JSON values."""
        worker = self._idle.get()
        try:
            if worker is None or worker.poll() is not None:
                _stop(worker)
                worker = Popen(self._command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
                self._read_line(worker, _START_SECONDS)  # imports must not count against an answer
            assert worker.stdin
            worker.stdin.write(json.dumps([question, arguments, timeout]).encode() + b"\n")
            worker.stdin.flush()
            result, failure = json.loads(self._read_line(worker, timeout))
        except BaseException:
            _stop(worker)
            raise
        finally:
            self._idle.put(worker)
        if failure:
            raise WorkerError("error", f"{self._library} failed with {failure}")
        return result

    def stop(self) -> None:
        for worker in list(self._idle.queue):
            _stop(worker)

    def _read_line(self, worker: Popen[bytes], timeout: float) -> bytes:
        assert worker.stdout
        poller = select.poll()
        poller.register(worker.stdout, select.POLLIN)
        if not poller.poll(timeout * 1000):
            raise WorkerError("timeout", f"{self._library} took more than {timeout:g} s")
        if line := worker.stdout.readline():
            return line
        raise WorkerError("error", f"{self._library}'s process ended with status {worker.wait()}")


def _stop(worker: Popen[bytes] | None) -> None:
    if worker:
        with suppress(BrokenPipeError), worker:  # closes its pipes, and waits for it
            worker.kill()


def serve(*functions: Callable[..., Any]) -> None:
    """A worker's loop: one JSON question in, one JSON reply out, line by line."""
    by_name = {function.__name__: function for function in functions}
    with suppress(ValueError, OSError):  # macOS does not limit address space
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    replies, sys.stdout = sys.stdout, sys.stderr
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        question, arguments, timeout = json.loads(line)
        # An unhandled alarm ends the process even if its parent is no longer there to kill it.
        signal.alarm(math.ceil(timeout) + 5)
        try:
            reply = [by_name[question](*arguments), None]
        except Exception as error:
            reply = [None, f"{type(error).__name__}: {str(error)[:200]}"]
        signal.alarm(0)
        print(json.dumps(reply), file=replies, flush=True)
