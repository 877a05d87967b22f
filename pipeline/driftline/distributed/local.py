"""Replicas as processes of this machine, each with GPUs of its own."""

import multiprocessing
import os
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.managers import BaseManager
from typing import Any

from driftline.core.errors import BadInputError
from driftline.distributed.process import keep_freed_memory
from driftline.distributed.replica import MOST_LANES, Host, Replica, Site


class _Manager(BaseManager):
    """Serves a `Host` from another process, with a thread there for each thread that calls it."""

    Host: Any


_Manager.register("Host", Host)


class ThisMachine(Site):
    def __init__(self, gpus_each: int) -> None:
        self._cores, self._is_a_model = len(os.sched_getaffinity(0)), gpus_each > 0
        gpus = visible_gpus() if gpus_each else []
        starts = range(0, len(gpus) - gpus_each + 1, gpus_each or 1)
        self._groups = [gpus[start : start + gpus_each] for start in starts] if gpus else None

    def room(self) -> int:
        if self._groups is None:
            return 1 if self._is_a_model else self._cores  # one model keeps every core busy
        return len(self._groups)

    def start(self, seat: int, seats: int) -> Replica:
        return _Process(self.variables(seat, seats))

    def variables(self, seat: int, seats: int) -> dict[str, str]:
        variables = {"OMP_NUM_THREADS": str(max(1, self._cores // seats))}
        if self._groups is None:
            return variables
        if seats > len(self._groups):
            raise BadInputError(
                f"replicas: this machine's GPUs have room for {len(self._groups)}, not {seats}. "
                "Ask for fewer, or for `auto`, or lower the sampler's tensor_parallel_size."
            )
        return variables | {"CUDA_VISIBLE_DEVICES": ",".join(self._groups[seat])}


def visible_gpus() -> list[str]:
    import torch

    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else list(map(str, range(count)))


class _Process(Replica):
    lost = (EOFError, OSError)

    def __init__(self, variables: dict[str, str]) -> None:
        self._threads = ThreadPoolExecutor(MOST_LANES)
        self._manager = _Manager(ctx=multiprocessing.get_context("spawn"))
        self._manager.start(keep_freed_memory)
        self._host = self._manager.Host(sys.path, variables)

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        return self._threads.submit(getattr(self._host, method), *arguments)

    def kill(self) -> None:
        self._manager.shutdown()
        self._threads.shutdown(wait=False)
