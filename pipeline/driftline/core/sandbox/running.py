"""The `sandbox` settings, and the method that runs a program under them."""

import inspect
import json
import math
import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import IO, Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from driftline.core.errors import BadInputError, one_line
from driftline.core.sandbox import bubblewrap, launcher
from driftline.core.spec import Spec, locate

_MIB = 2**20
_START_SECONDS = 60
_ENVIRONMENT = {
    "PATH": "/usr/bin:/bin",
    "PYTHONHASHSEED": "0",  # the preference losses assume that equal calls get equal answers
    # A thread for each core would use up the limits on processes and on memory.
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
}


@dataclass(frozen=True)
class Execution:
    status: Literal["ok", "error", "timeout"]
    output: str
    """Standard output and standard error, in the order they were written."""


class Sandbox(Spec):
    isolation: Literal["bubblewrap", "process"] = "bubblewrap"
    timeout: float = Field(default=10, gt=0)
    memory_mb: int = Field(default=2048, ge=64)
    processes: int = Field(default=32, ge=1)
    scratch_mb: int = Field(default=64, ge=1)
    max_output_bytes: int = Field(default=2000, ge=2)
    readable: list[str] = []
    variables: list[str] = []

    @field_validator("readable")
    @classmethod
    def _locate(cls, written: list[str], info: ValidationInfo) -> list[str]:
        found = {name: locate(name, info) for name in written}
        if missing := [name for name, path in found.items() if path is None or not path.exists()]:
            raise ValueError(f"there is no file or folder at '{missing[0]}'")
        return [os.path.normpath(str(path)) for path in found.values()]

    def run(
        self, code: str, inputs: Mapping[str, Any] | None = None, files: Sequence[str] = ()
    ) -> Execution:
        """Runs code in a new interpreter, with `inputs` as its globals and `files` readable.

        Errors and timeouts of the code are returned. Only a sandbox that cannot start raises.
        """
        with ExitStack() as stack:
            request = stack.enter_context(tempfile.TemporaryFile())
            request.write(json.dumps(self._request(code, inputs or {})).encode())
            request.seek(0)
            try:
                process, first = self._start(request, files, stack)
            except OSError as error:
                raise self._start_error(one_line(error)) from error
            output = _Output(self.max_output_bytes)
            with process:
                try:
                    in_time = output.read_until_exit(process, self.timeout)
                finally:
                    _kill(process, first)
                output.read_the_rest(process)
        if not output.is_ready:
            raise self._start_error(output.text(whole=True) or f"exit status {process.returncode}")
        if not in_time:
            note = f"Stopped: the code ran for more than {self.timeout:g} s."
            return Execution("timeout", f"{output.text(whole=False)}\n{note}".lstrip())
        text = output.text(whole=True)
        if process.returncode and not text:
            text = f"The code ended with exit status {process.returncode}."
        return Execution("error" if process.returncode else "ok", text)

    def check(self, limits: str = "its limits") -> None:
        """Raises BadInputError if no program can run. `limits` says what the user should raise."""
        if (outcome := self.run("pass")).status != "ok":
            raise BadInputError(
                f"An empty program fails in the sandbox ({outcome.output}). Raise {limits}."
            )

    def _request(self, code: str, inputs: Mapping[str, Any]) -> dict[str, Any]:
        confined = self.isolation == "bubblewrap"
        limits = {
            "RLIMIT_AS": self.memory_mb * _MIB,
            "RLIMIT_FSIZE": self.scratch_mb * _MIB,
            "RLIMIT_CORE": 0,
        }
        if confined:  # outside a namespace it would count all of the user's processes
            limits["RLIMIT_NPROC"] = self.processes + (os.geteuid() != 0)  # the launcher is one
        return {
            "code": code,
            "variables": inputs,
            "limits": limits,
            "user": bubblewrap.NOBODY if confined and os.geteuid() == 0 else None,
            "abandoned_after": math.ceil(self.timeout) + 5,
        }

    def _start(
        self, request: IO[bytes], files: Sequence[str], stack: ExitStack
    ) -> tuple["subprocess.Popen[bytes]", int | None]:
        command = [bubblewrap.PYTHON, "-sPBu", "-Xutf8", "-c", inspect.getsource(launcher)]
        environment = _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(bubblewrap.package_folders())}
        environment |= {name: os.environ[name] for name in self.variables if name in os.environ}
        options: dict[str, Any] = {"stdin": request, "stdout": subprocess.PIPE, "bufsize": 0}
        options |= {"stderr": subprocess.STDOUT, "start_new_session": True}
        if self.isolation == "bubblewrap":
            environment["HOME"] = bubblewrap.SCRATCH
            readable, size = [*self.readable, *files], self.scratch_mb * _MIB
            return bubblewrap.start(command, readable, size, env=environment, **options)
        scratch = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        environment |= {"HOME": scratch, "TMPDIR": scratch}
        return subprocess.Popen(command, cwd=scratch, env=environment, **options), None

    def _start_error(self, cause: str) -> BadInputError:
        if self.isolation == "process":
            return BadInputError(f"Python did not start for the sandbox ({cause}).")
        return BadInputError(
            f"bubblewrap cannot run here ({cause}). Install version 0.8 or later (`apt install "
            "bubblewrap`), and allow user namespaces. To run the model's code with your own files "
            "and network open to it, set its sandbox.isolation=process."
        )


class _Output:
    """Keeps the start and the end of a process's output, up to `limit` bytes in all.

    No limit on file size covers a pipe, so memory is bounded here.
    """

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
                self._add(chunk := process.stdout.read(2**16))
                is_open = bool(chunk)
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

    def _add(self, chunk: bytes) -> None:
        if not self.is_ready and launcher.READY in chunk:  # what came before is not the code's
            self.is_ready, self._is_cut, self._head, self._tail = True, False, b"", b""
            chunk = chunk.partition(launcher.READY)[2]
        room = self._half - len(self._head)
        self._head += chunk[:room]
        rest = self._tail + chunk[room:]
        self._is_cut |= len(rest) > self._half
        self._tail = rest[-self._half :]


def _kill(process: "subprocess.Popen[bytes]", first: int | None) -> None:
    with suppress(ProcessLookupError):
        if first is None:
            os.killpg(process.pid, signal.SIGKILL)  # it is not reaped yet, so the id is its own
        elif process.poll() is None:
            os.kill(first, signal.SIGKILL)
    process.wait()
