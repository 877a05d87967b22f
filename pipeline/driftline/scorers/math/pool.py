"""Worker processes for math-verify.

Its own timeout needs the main thread and cannot stop one long big-number operation, so each
question goes to a process that can be killed.
"""

import atexit
import json
import os
import queue
import select
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from driftline.core.records import Status

_WORKER = str(Path(__file__).with_name("worker.py"))
"""The worker is run by path, so that it spends no time or memory on importing the package."""
_START_SECONDS = 120
_MAX_WORKERS = 8


class WorkerError(Exception):
    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status


class _Worker:
    """One process, started on first use and again after it has been killed."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, question: str, arguments: Sequence[str], timeout: float) -> bool:
        try:
            if self._process is None or self._process.poll() is not None:
                self._start()
            assert self._process is not None and self._process.stdin is not None
            self._process.stdin.write(json.dumps([question, arguments, timeout]).encode() + b"\n")
            reply = json.loads(self._read_line(timeout))
        except BaseException:
            self.stop()
            raise
        if isinstance(reply, str):
            raise WorkerError("error", f"math-verify failed with {reply}")
        return bool(reply)

    def stop(self) -> None:
        if self._process is not None:
            with self._process:
                self._process.kill()
            self._process = None

    def _start(self) -> None:
        self.stop()
        self._process = subprocess.Popen(
            [sys.executable, "-P", _WORKER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )
        self._read_line(_START_SECONDS)  # importing sympy must not count against an answer

    def _read_line(self, timeout: float) -> bytes:
        assert self._process is not None and self._process.stdout is not None
        poller = select.poll()
        poller.register(self._process.stdout, select.POLLIN)
        if not poller.poll(timeout * 1000):
            raise WorkerError("timeout", f"math-verify took more than {timeout:g} s")
        if line := self._process.stdout.readline():
            return line
        status = self._process.wait()
        raise WorkerError("error", f"math-verify's process ended with status {status}")


class Pool:
    """A thread-safe set of workers. The most recently used goes first, so few ever start."""

    def __init__(self, size: int) -> None:
        self._workers = [_Worker() for _ in range(size)]
        self._idle: queue.LifoQueue[_Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def ask(self, question: str, arguments: Sequence[str], timeout: float) -> bool:
        """Calls the function named `question` in `driftline.scorers.math.worker`."""
        worker = self._idle.get()
        try:
            return worker.ask(question, arguments, timeout)
        finally:
            self._idle.put(worker)

    def stop(self) -> None:
        for worker in self._workers:
            worker.stop()


POOL = Pool(min(os.cpu_count() or 1, _MAX_WORKERS))
atexit.register(POOL.stop)
