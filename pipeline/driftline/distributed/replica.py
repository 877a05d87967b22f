"""What a replica is, from the outside and from within."""

import os
import pickle
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from driftline.core.errors import DriftlineError
from driftline.distributed.placement import Service

MOST_LANES = 64


class Replica(ABC):
    lost: tuple[type[BaseException], ...]
    """What a call raises if the replica has died."""

    @abstractmethod
    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Calls a method of its `Host`."""

    @abstractmethod
    def kill(self) -> None: ...


class Site(ABC):
    """Where replicas run."""

    @abstractmethod
    def room(self) -> int:
        """How many replicas it takes to use all that is there."""

    @abstractmethod
    def start(self, seat: int, seats: int) -> Replica:
        """A replacement gets the seat of the one that died."""

    def close(self) -> None:  # noqa: B027
        """Called once every replica has been killed."""


class Host:
    """Holds a service in a replica's process. Several threads call it at once.

    It returns the errors that are meant for the user, so that each site need not pass them on.
    """

    def __init__(self, import_path: Sequence[str], variables: Mapping[str, str]) -> None:
        sys.path += [entry for entry in import_path if entry not in sys.path]
        os.environ.update(variables)
        self._home = ThreadPoolExecutor(1)  # an engine belongs to the thread that started it
        self._held = ExitStack()

    def open(self, pickled: bytes) -> int | Exception:
        """Starts the service, and gives its number of lanes."""

        def enter() -> int:
            start: Callable[[], AbstractContextManager[Service]] = pickle.loads(pickled)
            self._service = self._held.enter_context(start())
            return min(self._service.lanes, MOST_LANES)

        lanes: int | Exception = _or_its_error(self._home.submit(enter).result)
        return lanes

    def work(self, item: Any) -> Any:
        if self._service.lanes > 1:
            return _or_its_error(lambda: self._service.work(item))
        return _or_its_error(self._home.submit(self._service.work, item).result)

    def close(self) -> None:
        self._home.submit(self._held.close).result()


def _or_its_error(compute: Callable[[], Any]) -> Any:
    try:
        return compute()
    except (DriftlineError, OSError) as error:
        return error
