"""Reads what a sandboxed program prints, in bounded memory."""

import os
import select
import subprocess
import time

from driftline.core.sandbox import launcher

START_SECONDS = 60


class Output:
    """Keeps the start and the end of a process's output, up to `limit` bytes in all.

    No limit on file size covers a pipe, so memory is bounded here.
    """

    def __init__(self, limit: int, *, is_ready: bool = False) -> None:
        self.is_ready = is_ready
        self._half = limit // 2
        self._head = self._tail = b""
        self._is_cut = False

    def read_until_exit(self, process: "subprocess.Popen[bytes]", timeout: float) -> bool:
        """Returns False on a timeout. The interpreter's start-up does not count towards it."""
        assert process.stdout
        pipe = select.poll()
        pipe.register(process.stdout)
        deadline, is_open = time.monotonic() + START_SECONDS, True
        # Wait for exit, not EOF: the code may close the pipe, or leave a child holding it open.
        while not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if time.monotonic() > deadline:
                return False
            was_ready = self.is_ready
            if not is_open:
                time.sleep(0.002)
            elif pipe.poll(20):
                self._add(chunk := process.stdout.read(2**16))
                is_open = bool(chunk)
            if self.is_ready and not was_ready:
                deadline = time.monotonic() + timeout
        return True

    def read_the_rest(self, process: "subprocess.Popen[bytes]") -> bool:
        """Reads what is waiting, and returns whether there was any."""
        assert process.stdout
        os.set_blocking(process.stdout.fileno(), False)
        self._add(chunk := process.stdout.read(2**20) or b"")  # as much as a pipe can hold
        return bool(chunk)

    def text(self, *, whole: bool) -> str:
        """The output. Unless `whole`, a cut one omits its end, which depends on machine speed."""
        parts = [self._head + self._tail]
        if self._is_cut:
            parts = [self._head, b"[output cut]", self._tail if whole else b""]
        return b"\n".join(parts).decode(errors="replace").rstrip()

    def _add(self, chunk: bytes) -> None:
        if not self.is_ready and launcher.READY in chunk:  # what came before is not the code's
            self.is_ready, self._is_cut, self._head, self._tail = True, False, b"", b""
            chunk = chunk.partition(launcher.READY)[2]
        room = self._half - len(self._head)
        self._head += chunk[:room]
        rest = self._tail + chunk[room:]
        self._is_cut |= len(rest) > self._half
        self._tail = rest[-self._half :]
