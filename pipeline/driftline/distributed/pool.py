"""Hands work items to replicas, and retries them if one dies. Replicas never write to the store."""

import math
import pickle
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager, closing
from typing import Any

from driftline.core import progress
from driftline.core.errors import DriftlineError
from driftline.distributed.cluster import RayBackend
from driftline.distributed.local import LocalBackend
from driftline.distributed.placement import Replicas, Service
from driftline.distributed.replica import Backend, Replica

_MAX_DEATHS = 3
"""A replica that dies this often in a row, finishing nothing, is being killed by its work."""
_CLOSING_SECONDS = 60
_NOTICE_SECONDS = 300


def spread(
    replicas: Replicas,
    start: Callable[[], AbstractContextManager[Service]],
    items: Mapping[int, Any],
) -> Generator[tuple[int, Any]]:
    """Yields (number, result) as items finish. `start` and the items must be picklable."""
    ray, gpus = replicas.ray, replicas.gpus
    backend = RayBackend(ray, gpus, replicas.cpus) if ray else LocalBackend(gpus)
    with closing(backend):
        wanted = max(1, backend.capacity()) if replicas.count == "auto" else replicas.count
        with closing(_Pool(backend, min(wanted, len(items)), pickle.dumps(start), items)) as pool:
            yield from pool.results()


class _Pool:
    def __init__(self, backend: Backend, size: int, start: bytes, items: Mapping[int, Any]) -> None:
        self._backend, self._size, self._start, self._items = backend, size, start, items
        self._waiting = deque(items)
        self._index_of: dict[Replica, int] = {}
        self._deaths = [0] * size
        self._free_slots: deque[Replica] = deque()
        self._calls: dict[Future[Any], tuple[Replica, int | None]] = {}
        """Each pending call's replica and item number, which is None while a replica starts."""

    def results(self) -> Iterator[tuple[int, Any]]:
        for index in range(self._size):
            self._start_replica(index)
        for _ in self._items:
            yield self._next_result()
        idle = self._index_of.keys() & self._free_slots  # any other is still loading its model
        wait([replica.call("close") for replica in idle], _CLOSING_SECONDS)

    def close(self) -> None:
        for replica in self._index_of:
            replica.kill()

    def _next_result(self) -> tuple[int, Any]:
        while True:
            self._dispatch()
            call = self._finished_call()
            replica, number = self._calls.pop(call)
            try:
                result = call.result()
            except replica.death_errors:
                self._waiting.extendleft([] if number is None else [number])
                self._replace(replica)
                continue
            if isinstance(result, Exception):
                raise result
            if number is None:
                # The first to load its model must leave some items for the others.
                fair_share = math.ceil(len(self._items) / self._size)
                self._free_slots += [replica] * min(result, fair_share)
            else:
                self._free_slots.append(replica)
                if replica in self._index_of:
                    self._deaths[self._index_of[replica]] = 0
                return number, result

    def _dispatch(self) -> None:
        while self._waiting and self._free_slots:
            if (replica := self._free_slots.popleft()) in self._index_of:
                number = self._waiting.popleft()
                self._calls[replica.call("work", self._items[number])] = replica, number

    def _finished_call(self) -> Future[Any]:
        while not (done := wait(self._calls, _NOTICE_SECONDS, FIRST_COMPLETED).done):
            if all(number is None for _, number in self._calls.values()):
                progress.say("No replica is ready yet: each waits for a node, or loads its model.")
        return done.pop()

    def _start_replica(self, index: int) -> None:
        replica = self._backend.start(index, self._size)
        self._index_of[replica] = index
        self._calls[replica.call("open", self._start)] = replica, None

    def _replace(self, replica: Replica) -> None:
        if (index := self._index_of.pop(replica, None)) is None:
            return  # another of its calls has already reported the death
        replica.kill()
        self._deaths[index] += 1
        if self._deaths[index] == _MAX_DEATHS:
            raise DriftlineError(
                f"A replica died {_MAX_DEATHS} times without finishing a shard, perhaps for lack "
                "of memory. Finished shards are kept: ask for fewer replicas, and run again."
            )
        progress.warn("A replica died. Another is started, and its shards are dealt out again.")
        self._start_replica(index)
