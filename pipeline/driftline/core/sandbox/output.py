"""Captures a sandboxed process's output in bounded memory, as no file size limit covers a pipe."""

import os
import select
import subprocess
import time

from driftline.core.sandbox.launcher import READY

_START_SECONDS = 60


class Output:
    """Keeps the start and the end of a process's output, up to `limit` bytes in all."""

    def __init__(self, limit: int) -> None:
        self.is_ready = False
        self._half = limit // 2
        self._head = self._tail = b""
        self._is_cut = False

    def read_until_exit(self, process: "subprocess.Popen[bytes]", timeout: float) -> bool:
        """Returns False on a timeout. The interpreter's start-up does not count towards it."""
        assert process.stdout
        pipe = select.poll()
        pipe.register(process.stdout)
        deadline, is_open = time.monotonic() + _START_SECONDS, True
        # Wait for exit, not EOF: the code may close the pipe, or leave a child holding it open.
        while not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if time.monotonic() > deadline:
                return False
            was_ready = self.is_ready
            if not is_open:
                time.sleep(0.002)
            elif pipe.poll(20):
                is_open = self._add(process.stdout.read(2**16))
            if self.is_ready and not was_ready:
                deadline = time.monotonic() + timeout
        return True

    def read_the_rest(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdout
        os.set_blocking(process.stdout.fileno(), False)
        self._add(process.stdout.read(2**20) or b"")  # as much as a pipe can hold

    def text(self, *, whole: bool) -> str:
        """The output. Unless `whole`, a cut one omits its end, which depends on machine speed."""
        parts = [self._head + self._tail]
        if self._is_cut:
            parts = [self._head, b"[output cut]", self._tail if whole else b""]
        return b"\n".join(parts).decode(errors="replace").rstrip()

    def _add(self, chunk: bytes) -> bool:
        if not self.is_ready and READY in chunk:  # what came before is not the code's
            self.is_ready, self._is_cut, self._head, self._tail = True, False, b"", b""
            self._keep(chunk.partition(READY)[2])
        else:
            self._keep(chunk)
        return bool(chunk)

    def _keep(self, chunk: bytes) -> None:
        room = self._half - len(self._head)
        self._head += chunk[:room]
        rest = self._tail + chunk[room:]
        self._is_cut |= len(rest) > self._half
        self._tail = rest[-self._half :]
