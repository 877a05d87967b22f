"""The `sandbox` settings, and the method that runs a program under them."""

import inspect
import json
import math
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from driftline.core.errors import BadInputError, one_line
from driftline.core.sandbox import bubblewrap, launcher
from driftline.core.sandbox.output import Output
from driftline.core.spec import Spec, locate

_MIB = 2**20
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


def timed_out(output: str, seconds: float, more: str = "") -> Execution:
    note = f"Stopped: the code ran for more than {seconds:g} s. {more}"
    return Execution("timeout", f"{output}\n{note}".strip())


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
        self,
        code: str,
        inputs: Mapping[str, Any] | None = None,
        files: Sequence[str] = (),
        *,
        is_private: bool = False,
    ) -> Execution:
        """Runs code in a new interpreter, with `inputs` as its globals and `files` readable.

        If it `is_private`, the programs that it starts cannot read its memory or its inputs.
        Errors and timeouts of the code are returned. Only a sandbox that cannot start raises.
        """
        output = Output(self.max_output_bytes)
        with tempfile.TemporaryFile() as request:
            request.write(
                json.dumps(self.request(code, inputs or {}) | {"is_private": is_private}).encode()
            )
            request.seek(0)
            with self.started(request, files, output) as process:
                in_time = output.read_until_exit(process, self.timeout)
        if not output.is_ready:
            raise self.start_error(output.text(whole=True) or f"exit status {process.returncode}")
        if not in_time:
            return timed_out(output.text(whole=False), self.timeout)
        text = output.text(whole=True)
        if process.returncode and not text:
            text = f"The code ended with exit status {process.returncode}."
        return Execution("error" if process.returncode else "ok", text)

    @property
    def abandoned_after(self) -> int:
        """The seconds after which code is ended from within, in case its caller was killed."""
        return math.ceil(self.timeout) + 5

    def check(self, limits: str = "its limits") -> None:
        """Raises BadInputError if no program can run. `limits` says what the user should raise."""
        if (outcome := self.run("pass")).status != "ok":
            raise BadInputError(
                f"An empty program fails in the sandbox ({outcome.output}). Raise {limits}."
            )

    @contextmanager
    def started(
        self, request: IO[bytes] | socket.socket, files: Sequence[str], output: Output
    ) -> Iterator["subprocess.Popen[bytes]"]:
        """The launcher, reading from `request`. On exit it is killed, and `output` filled."""
        with ExitStack() as stack:
            try:
                process, first = self._start(request, files, stack)
            except OSError as error:
                raise self.start_error(one_line(error)) from error
            with process:
                try:
                    yield process
                finally:
                    _kill(process, first)
                output.read_the_rest(process)

    def request(self, code: str | None, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """What the launcher reads first. Without code, it waits for a session's programs."""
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
            "abandoned_after": 0 if code is None else self.abandoned_after,
        }

    def _start(
        self, request: IO[bytes] | socket.socket, files: Sequence[str], stack: ExitStack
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

    def start_error(self, cause: str) -> BadInputError:
        if self.isolation == "process":
            return BadInputError(f"Python did not start for the sandbox ({cause}).")
        return BadInputError(
            f"bubblewrap cannot run here ({cause}). Install version 0.8 or later (`apt install "
            "bubblewrap`), and allow user namespaces. To run the model's code with your own files "
            "and network open to it, set its sandbox.isolation=process."
        )


def _kill(process: "subprocess.Popen[bytes]", first: int | None) -> None:
    with suppress(ProcessLookupError):
        if first is None:
            os.killpg(process.pid, signal.SIGKILL)  # it is not reaped yet, so the id is its own
        elif process.poll() is None:
            os.kill(first, signal.SIGKILL)
    process.wait()
