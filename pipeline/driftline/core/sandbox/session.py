"""A sandboxed interpreter that runs one program after another, and keeps what each one leaves."""

import json
import select
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from driftline.core.sandbox import launcher
from driftline.core.sandbox.output import START_SECONDS, Output
from driftline.core.sandbox.running import Execution, Sandbox, timed_out

_RESTARTED = "The interpreter was restarted, and its state is lost."


class Session:
    """Starts at its first program, and again after one that timed out or ended the interpreter."""

    def __init__(self, sandbox: Sandbox, files: Sequence[str] = ()) -> None:
        self._sandbox, self._files = sandbox, files
        self._stack: ExitStack | None = None

    def run(
        self, code: str, inputs: Mapping[str, Any] | None = None, *, apart: bool = False
    ) -> Execution:
        """Like `Sandbox.run`. With `apart` the code runs in a fork, and leaves no variable."""
        if not self.is_running:
            self._start()
        limit, output = self._sandbox.timeout, Output(self._sandbox.max_output_bytes, is_ready=True)
        job = {"code": code, "variables": inputs or {}, "apart": apart}
        self._send(job | {"abandoned_after": self._sandbox.abandoned_after})
        status = self._wait(output, limit)
        if status in (launcher.PASSED, launcher.FAILED):
            return Execution(
                "ok" if status == launcher.PASSED else "error", output.text(whole=True)
            )
        self.close()
        if status is None:
            return timed_out(output.text(whole=False), limit, _RESTARTED)
        return Execution("error", f"{output.text(whole=True)}\n{_RESTARTED}".lstrip())

    @property
    def is_running(self) -> bool:
        return self._stack is not None

    def close(self) -> None:
        stack, self._stack = self._stack, None
        if stack:
            stack.close()

    def _start(self) -> None:
        with ExitStack() as stack:
            self._channel, theirs = map(stack.enter_context, socket.socketpair())
            output = Output(self._sandbox.max_output_bytes)
            self._process = stack.enter_context(self._sandbox.started(theirs, self._files, output))
            theirs.close()
            self._send(self._sandbox.request(None, {}))
            if self._wait(output, START_SECONDS) != launcher.PASSED:
                raise self._sandbox.start_error(output.text(whole=True) or "it ended at once")
            self._stack = stack.pop_all()

    def _send(self, message: Mapping[str, Any]) -> None:
        with suppress(ConnectionError):  # `_wait` then finds that it has ended
            self._channel.sendall(json.dumps(message).encode() + b"\n")

    def _wait(self, output: Output, seconds: float) -> bytes | None:
        """The program's status, which is empty if the interpreter ended. None on a timeout."""
        assert self._process.stdout
        deadline, watched = time.monotonic() + seconds, select.poll()
        for source in (self._channel, self._process.stdout):
            watched.register(source, select.POLLIN)
        while (left := deadline - time.monotonic()) > 0:
            ready = dict(watched.poll(1000 * left))
            if ready and not output.read_the_rest(self._process):
                time.sleep(0.002)  # the code may have closed its output
            if self._channel.fileno() in ready:
                with suppress(ConnectionError):
                    return self._channel.recv(1)
                return b""
        return None
