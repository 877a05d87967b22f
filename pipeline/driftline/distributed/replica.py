"""A replica is a process that holds one copy of a model. Here are its handle and its server."""

import os
import pickle
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from driftline.core.concurrency import Result
from driftline.core.errors import DriftlineError
from driftline.distributed.placement import Service
from driftline.distributed.process import take_children_along

MAX_CONCURRENCY = 64


class Replica(ABC):
    death_errors: tuple[type[BaseException], ...]
    """What a call raises if the replica has died."""

    @abstractmethod
    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Calls a method of the replica's `ReplicaServer`."""

    @abstractmethod
    def kill(self) -> None: ...


class Backend(ABC):
    """Starts replicas, on this machine or on a Ray cluster."""

    @abstractmethod
    def capacity(self) -> int:
        """How many replicas it takes to use all the available hardware."""

    @abstractmethod
    def start(self, index: int, count: int) -> Replica:
        """Starts replica `index` of `count`. A replacement reuses the dead replica's index."""

    def close(self) -> None:  # noqa: B027
        """Called once every replica has been killed."""


class ReplicaServer:
    """Runs a `Service` inside a replica's process. Several threads call it at once.

    Errors meant for the user are returned, not raised, so they pass through any backend unchanged.
    """

    def __init__(self, import_path: Sequence[str], variables: Mapping[str, str]) -> None:
        take_children_along()  # or its replacement would find the GPU taken
        sys.path += [entry for entry in import_path if entry not in sys.path]
        os.environ.update(variables)
        self._thread = ThreadPoolExecutor(1)  # an engine belongs to the thread that started it
        self._stack = ExitStack()

    def open(self, pickled: bytes) -> int | Exception:
        """Starts the service, and returns how many items it takes at once."""

        def enter() -> int:
            start: Callable[[], AbstractContextManager[Service]] = pickle.loads(pickled)
            self._service = self._stack.enter_context(start())
            return min(self._service.concurrency, MAX_CONCURRENCY)

        return _result_or_error(self._thread.submit(enter).result)

    def work(self, item: Any) -> Any:
        if self._service.concurrency > 1:
            return _result_or_error(lambda: self._service.work(item))
        return _result_or_error(self._thread.submit(self._service.work, item).result)

    def close(self) -> None:
        self._thread.submit(self._stack.close).result()


def _result_or_error(compute: Callable[[], Result]) -> Result | Exception:
    try:
        return compute()
    except (DriftlineError, OSError) as error:
        return error
