"""The sampler's side of instances that run in processes. host.py has the other side."""

import asyncio
import io
import os
import pickle
import socket
import subprocess
import sys
from contextlib import suppress
from typing import Any, Self

from driftline.core.errors import BadInputError, DriftlineError, one_line
from driftline.core.plugins import PluginPickler
from driftline.core.processes import import_path
from driftline.environments import EnvironmentFailedError
from driftline.environments.instances import StatefulEnvironment

_LOAD_SECONDS = 600
_QUOTED_BYTES = 300


class Host:
    """Starts the process that instances are forked from."""

    def __init__(self, environment: StatefulEnvironment) -> None:
        self._environment = environment
        environment.tools()  # which it remembers, so that no instance has to ask for them
        PluginPickler(pickled := io.BytesIO()).dump(environment)
        self._control, theirs = socket.socketpair()
        variables = {
            "PYTHONPATH": import_path(),
            "PYTHONHASHSEED": "0",  # or the order of a set would differ when a run is resumed
            "OPENBLAS_NUM_THREADS": "1",
        }
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "driftline.environments.instances.host"],
                stdin=theirs.fileno(),
                stdout=2,
                env=os.environ | variables,
                start_new_session=True,  # it must outlive a kill of our group, to clean up
            )
        self._control.sendall(pickled.getvalue())

    async def ready(self) -> None:
        """Waits until the environment's libraries are loaded."""
        self._control.setblocking(False)
        try:
            async with asyncio.timeout(_LOAD_SECONDS):
                reply = await asyncio.get_running_loop().sock_recv(self._control, 2**16)
        except (TimeoutError, ConnectionError):
            reply = b""
        self._control.setblocking(True)
        if not reply:
            self._process.kill()
        if problem := pickle.loads(reply) if reply else "The environment does not load.":
            raise BadInputError(problem)

    async def fork(self) -> "InstanceProcess":
        try:
            (calls, their_calls), (output, their_output) = socket.socketpair(), os.pipe()
            with their_calls, io.FileIO(their_output, "w"):
                socket.send_fds(self._control, [b"+"], [their_calls.fileno(), their_output])
        except OSError as error:
            raise DriftlineError(
                f"No process can be started for an instance ({one_line(error)}). Finished work is "
                "kept: lower the environment's max_instances, and run again."
            ) from error
        return await InstanceProcess(self._environment).connected(calls, io.FileIO(output))

    def close(self) -> None:
        """Returns when every instance, and all that it started, has ended."""
        with self._control, suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        try:
            self._process.wait(30)
        except subprocess.TimeoutExpired:  # it is still loading a library
            self._process.kill()
            self._process.wait()


class InstanceProcess:
    """Calls a `Driver` in another process, within the environment's limits on time and output."""

    def __init__(self, environment: StatefulEnvironment) -> None:
        self._seconds, self._megabytes = environment.step_timeout, environment.max_output_mb
        self._printed, self._last_words = 0, b""

    async def connected(self, calls: socket.socket, output: io.FileIO) -> Self:
        self._output, self._loop = output, asyncio.get_running_loop()
        self._replies, self._calls = await asyncio.open_unix_connection(sock=calls)
        os.set_blocking(output.fileno(), False)
        self._loop.add_reader(output, self._read_output)
        return self

    async def call(self, method: str, *arguments: object) -> Any:
        self._printed = 0
        try:
            async with asyncio.timeout(self._seconds):
                self._calls.write(pickle.dumps((method, arguments)))
                size = int.from_bytes(await self._replies.readexactly(8))
                result, error = pickle.loads(await self._replies.readexactly(size))
        except TimeoutError:
            error = f"it gave no answer within step_timeout ({self._seconds:g} s)"
        except (EOFError, ConnectionError):
            error = "its process died"
        while self._read_output():
            pass
        if self._has_flooded:
            error = f"it printed more than max_output_mb ({self._megabytes:g}) in one step"
        elif error and (words := " ".join(self._last_words.decode(errors="replace").split())):
            error += f". Its last output: {words}"
        if error:
            raise EnvironmentFailedError(error)
        return result

    def end(self) -> None:
        """Lets go of the lifeline, after which the host ends the process."""
        if not self._output.closed:
            self._loop.remove_reader(self._output)
            self._calls.transport.abort()
            self._output.close()

    @property
    def _has_flooded(self) -> bool:
        return self._printed > self._megabytes * 2**20

    def _read_output(self) -> bool:
        """Keeps only the end of what it prints. Returns whether there may be more."""
        if self._output.closed or (chunk := self._output.read(2**16)) is None:
            return False
        self._printed += len(chunk)
        self._last_words = (self._last_words + chunk)[-_QUOTED_BYTES:]
        if self._has_flooded or not chunk:
            self.end()
        return bool(chunk)
