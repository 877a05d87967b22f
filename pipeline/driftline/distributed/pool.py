"""Dealing items out to replicas, and again if one dies. Only the caller writes to the store."""

import math
import pickle
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager, closing
from typing import Any

from driftline.core import progress
from driftline.core.errors import DriftlineError
from driftline.distributed.cluster import Cluster
from driftline.distributed.local import ThisMachine
from driftline.distributed.placement import Replicas, Service
from driftline.distributed.replica import Replica, Site

_LIVES = 3
"""After so many deaths in one seat with nothing finished in between, the fault is in the work."""
_CLOSING_SECONDS = 60
_PATIENCE_SECONDS = 300


def spread(
    replicas: Replicas,
    start: Callable[[], AbstractContextManager[Service]],
    items: Mapping[int, Any],
) -> Generator[tuple[int, Any]]:
    """Each item's number and result, as they finish. `start` and the items must be picklable."""
    site: Site
    if replicas.ray:
        site = Cluster(replicas.ray, replicas.gpus, replicas.cpus)
    else:
        site = ThisMachine(replicas.gpus)
    with closing(site):
        wanted = max(1, site.room()) if replicas.count == "auto" else replicas.count
        with closing(_Pool(site, min(wanted, len(items)), pickle.dumps(start), items)) as pool:
            yield from pool.results()


class _Pool:
    def __init__(self, site: Site, seats: int, start: bytes, items: Mapping[int, Any]) -> None:
        self._site, self._seats, self._start, self._items = site, seats, start, items
        self._waiting = deque(items)
        self._seat_of: dict[Replica, int] = {}
        self._deaths = [0] * seats
        self._opened: list[Replica] = []
        self._free_lanes: deque[Replica] = deque()
        self._calls: dict[Future[Any], tuple[Replica, int | None]] = {}
        """The item that each is about, or None while the replica opens."""

    def results(self) -> Iterator[tuple[int, Any]]:
        for seat in range(self._seats):
            self._fill(seat)
        for _ in self._items:
            yield self._next_result()
        closed = [replica.call("close") for replica in self._opened if replica in self._seat_of]
        wait(closed, _CLOSING_SECONDS)

    def close(self) -> None:
        for replica in self._seat_of:
            replica.kill()

    def _next_result(self) -> tuple[int, Any]:
        while True:
            self._deal()
            call = self._finished_call()
            replica, number = self._calls.pop(call)
            try:
                result = call.result()
            except replica.lost:
                self._waiting.extendleft([] if number is None else [number])
                self._replace(replica)
                continue
            if isinstance(result, Exception):
                raise result
            if number is None:
                # The first to load its model must leave some items for the others.
                fair_share = math.ceil(len(self._items) / self._seats)
                self._free_lanes += [replica] * min(result, fair_share)
                self._opened.append(replica)
            else:
                self._free_lanes.append(replica)
                if replica in self._seat_of:
                    self._deaths[self._seat_of[replica]] = 0
                return number, result

    def _deal(self) -> None:
        while self._waiting and self._free_lanes:
            if (replica := self._free_lanes.popleft()) in self._seat_of:
                number = self._waiting.popleft()
                self._calls[replica.call("work", self._items[number])] = replica, number

    def _finished_call(self) -> Future[Any]:
        while not (done := wait(self._calls, _PATIENCE_SECONDS, FIRST_COMPLETED).done):
            if all(number is None for _, number in self._calls.values()):
                progress.say("No replica is ready yet: each waits for a node, or loads its model.")
        return done.pop()

    def _fill(self, seat: int) -> None:
        replica = self._site.start(seat, self._seats)
        self._seat_of[replica] = seat
        self._calls[replica.call("open", self._start)] = replica, None

    def _replace(self, replica: Replica) -> None:
        if (seat := self._seat_of.pop(replica, None)) is None:
            return  # another of its lanes has told us
        replica.kill()
        self._deaths[seat] += 1
        if self._deaths[seat] == _LIVES:
            raise DriftlineError(
                f"A replica died {_LIVES} times without finishing a shard, perhaps for lack of "
                "memory. Finished shards are kept: ask for fewer replicas, and run again."
            )
        progress.warn("A replica died. Another is started, and its shards are dealt out again.")
        self._fill(seat)
