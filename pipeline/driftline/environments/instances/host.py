"""The process that instances are forked from, and that ends them and all that they started.

The sampler's own process cannot be forked, since it has threads and a GPU. This one loads the
environment's libraries once, so an instance starts in milliseconds.

For each instance the sampler sends a socket for calls, and a pipe. That is the instance's standard
output and its lifeline: when the sampler closes its end, or dies, the instance is ended.
"""

import ctypes
import gc
import os
import pickle
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import NoReturn

import psutil

from driftline.core.errors import BadInputError, one_line
from driftline.environments.instances import StatefulEnvironment
from driftline.environments.instances.driver import Driver

_GRACE_SECONDS = 3
"""How long an instance gets to close itself, before it is killed."""
_POLL_SECONDS = 0.05
_SET_CHILD_SUBREAPER = 36


def main() -> None:
    """Standard input is a socket to the sampler. The first reply is a problem, or None."""
    control = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        with control.makefile("rb") as stream:
            environment: StatefulEnvironment = pickle.load(stream)
        environment.preload()
    except Exception as error:
        is_ours = isinstance(error, BadInputError)
        problem = str(error) if is_ours else f"The environment does not load ({one_line(error)})."
        control.sendall(pickle.dumps(problem))
        return
    gc.freeze()  # a collection would touch, and so copy, all the memory that a fork inherits
    _adopt_orphans()
    control.sendall(pickle.dumps(None))
    _Host(environment, control).run()


class _Host:
    def __init__(self, environment: StatefulEnvironment, control: socket.socket) -> None:
        self._environment, self._control = environment, control
        self._live: dict[int, int] = {}
        """Each instance's process id, by the descriptor of its lifeline."""
        self._ending: dict[int, float] = {}
        """The time at which each process is killed, by its id."""
        self._watched = select.poll()
        self._watched.register(control, select.POLLIN)
        self._is_open, self._next_sweep = True, float("inf")

    def run(self) -> None:
        while self._is_open or self._ending:
            is_waiting = self._ending or self._next_sweep < float("inf")
            for descriptor, _ in self._watched.poll(1000 * _POLL_SECONDS if is_waiting else None):
                if descriptor == self._control.fileno():
                    self._serve_the_sampler()
                elif descriptor in self._live:
                    self._end(descriptor)
            self._reap()
            if time.monotonic() > self._next_sweep:
                self._kill_orphans()
        self._kill_orphans()

    def _serve_the_sampler(self) -> None:
        with suppress(ConnectionError):
            if descriptors := socket.recv_fds(self._control, 1, 2)[1]:
                return self._fork(*descriptors)
        self._is_open = False
        self._watched.unregister(self._control)
        for lifeline in list(self._live):
            self._end(lifeline)
        return None

    def _fork(self, calls: int, lifeline: int) -> None:
        sys.stdout.flush()
        if not (child := os.fork()):
            os.setpgid(0, 0)
            for output in (1, 2):
                os.dup2(lifeline, output)
            for descriptor in (lifeline, *self._live, self._control.detach()):
                os.close(descriptor)
            _be_an_instance(Driver(self._environment), calls)
        with suppress(OSError):  # both do this, so that it holds whichever runs first
            os.setpgid(child, child)
        os.close(calls)
        self._live[lifeline] = child
        self._watched.register(lifeline, select.POLLERR)

    def _end(self, lifeline: int) -> None:
        self._watched.unregister(lifeline)
        os.close(lifeline)
        child = self._live.pop(lifeline)
        os.kill(child, signal.SIGTERM)  # it is not reaped yet, so the id is still its own
        self._ending[child] = time.monotonic() + _GRACE_SECONDS

    def _reap(self) -> None:
        for child, deadline in list(self._ending.items()):
            has_ended = os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if has_ended or time.monotonic() > deadline:
                for kill in (os.killpg, os.kill):
                    with suppress(OSError):
                        kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
                del self._ending[child]
                # Listing processes is slow, so one sweep serves many instances.
                self._next_sweep = min(self._next_sweep, time.monotonic() + 1)

    def _kill_orphans(self) -> None:
        """Kills what ended instances started outside their groups, such as an MCP server."""
        instances, self._next_sweep = {*self._live.values(), *self._ending}, float("inf")
        while orphans := {child.pid for child in psutil.Process().children()} - instances:
            for orphan in orphans:
                os.kill(orphan, signal.SIGKILL)
                os.waitpid(orphan, 0)


def _be_an_instance(driver: Driver, calls: int) -> NoReturn:
    try:
        try:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit())
            _adopt_orphans()  # so that the host takes none of them for an ended instance's
            os.set_inheritable(calls, False)
            _answer_calls(driver, socket.socket(fileno=calls))
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
    finally:
        with suppress(BaseException):
            driver.close()
        os._exit(0)


def _answer_calls(driver: Driver, calls: socket.socket) -> None:
    """Each reply is its size, and then a result or the text of an error."""
    with calls.makefile("rb") as requests:
        while requests.peek(1):
            method, arguments = pickle.load(requests)
            try:
                reply = pickle.dumps((getattr(driver, method)(*arguments), None))
            except Exception as error:
                reply = pickle.dumps((None, one_line(error)))
            sys.stdout.flush()
            calls.sendall(len(reply).to_bytes(8) + reply)


def _adopt_orphans() -> None:
    """Makes descendants whose parent dies children of this process. Only Linux can."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


if __name__ == "__main__":
    main()
    os._exit(0)  # a library's threads must not keep it alive
