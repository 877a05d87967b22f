"""Runs replicas as processes on this machine, each with its own GPUs."""

import multiprocessing
import os
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.managers import BaseManager
from typing import Any

from driftline.core.concurrency import usable_cores
from driftline.core.errors import BadInputError
from driftline.core.processes import die_with_parent
from driftline.distributed.process import keep_freed_memory
from driftline.distributed.replica import MAX_CONCURRENCY, Backend, Replica, ReplicaServer


class _Manager(BaseManager):
    """Serves a `ReplicaServer` from another process, with one thread for each caller."""

    ReplicaServer: Any


_Manager.register("ReplicaServer", ReplicaServer)


class LocalBackend(Backend):
    def __init__(self, gpus_each: int) -> None:
        self._cores, self._runs_a_model = len(usable_cores()), gpus_each > 0
        gpus = visible_gpus() if gpus_each else []
        starts = range(0, len(gpus) - gpus_each + 1, gpus_each or 1)
        self._groups = [gpus[start : start + gpus_each] for start in starts] if gpus else None

    def capacity(self) -> int:
        if self._groups is None:
            return 1 if self._runs_a_model else self._cores  # one model keeps every core busy
        return len(self._groups)

    def start(self, index: int, count: int) -> Replica:
        return _Process(self.variables(index, count))

    def variables(self, index: int, count: int) -> dict[str, str]:
        variables = {"OMP_NUM_THREADS": str(max(1, self._cores // count))}
        if self._groups is None:
            return variables
        if count > len(self._groups):
            raise BadInputError(
                f"replicas: this machine's GPUs have room for {len(self._groups)}, not {count}. "
                "Ask for fewer, or for `auto`, or lower the sampler's tensor_parallel_size."
            )
        return variables | {"CUDA_VISIBLE_DEVICES": ",".join(self._groups[index])}


def visible_gpus() -> list[str]:
    import torch

    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else list(map(str, range(count)))


def _prepare_process() -> None:
    keep_freed_memory()
    die_with_parent()  # a replica leads its own group, which a signal to its parent's misses


class _Process(Replica):
    death_errors = (EOFError, OSError)

    def __init__(self, variables: dict[str, str]) -> None:
        self._threads = ThreadPoolExecutor(MAX_CONCURRENCY)
        self._manager = _Manager(ctx=multiprocessing.get_context("spawn"))
        self._manager.start(_prepare_process)
        self._server = self._manager.ReplicaServer(sys.path, variables)

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        return self._threads.submit(getattr(self._server, method), *arguments)

    def kill(self) -> None:
        self._manager.shutdown()
        self._threads.shutdown(wait=False)
