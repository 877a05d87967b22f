"""Runs replicas as actors on a Ray cluster."""

import logging
import os
import socket
import sys
from concurrent.futures import Future
from typing import Any
from urllib.parse import urlsplit

from driftline.core.errors import BadInputError, one_line, require_extra
from driftline.distributed.placement import DEFAULT_ENV
from driftline.distributed.replica import MAX_CONCURRENCY, Backend, Replica, ReplicaServer

_CONNECT_SECONDS = 10


def check_cluster(address: str) -> None:
    """Fails fast if Ray is missing or unreachable. Ray itself would retry for minutes."""
    require_extra("ray", "ray", "replicas.ray", "leave the setting out to use this machine alone")
    if address != "auto":
        try:
            parts = urlsplit(address if "//" in address else f"//{address}")
            socket.create_connection((parts.hostname, parts.port or 0), _CONNECT_SECONDS).close()
        except (OSError, ValueError) as error:
            raise _unreachable(address, error) from error


class RayBackend(Backend):
    def __init__(self, address: str, gpus_each: int, cpus_each: int) -> None:
        check_cluster(address)
        import ray

        try:
            ray.init(address, logging_level=logging.WARNING)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise _unreachable(address, error) from error
        self._nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        has_gpus = any("GPU" in node for node in self._nodes)
        self._needs = {"CPU": cpus_each, "GPU": gpus_each if has_gpus else 0}

    def capacity(self) -> int:
        needs = [(kind, amount) for kind, amount in self._needs.items() if amount]
        return sum(min(int(node.get(k, 0) // n) for k, n in needs) for node in self._nodes)

    def start(self, index: int, count: int) -> Replica:
        if not self.capacity():
            raise BadInputError(
                f"No node of the Ray cluster has the {self._needs['CPU']} CPU(s) and "
                f"{self._needs['GPU']} GPU(s) of one replica. Lower replicas.cpus or the sampler's "
                "tensor_parallel_size."
            )
        return _Actor(self._needs["CPU"], self._needs["GPU"])

    def close(self) -> None:
        import ray

        ray.shutdown()


class _Actor(Replica):
    def __init__(self, cpus: int, gpus: int) -> None:
        import ray

        errors = ray.exceptions
        self.death_errors = (errors.RayActorError, errors.ObjectLostError, errors.OutOfMemoryError)
        options = {"max_concurrency": MAX_CONCURRENCY, "scheduling_strategy": "SPREAD"}
        actor = ray.remote(ReplicaServer).options(num_cpus=cpus, num_gpus=gpus, **options)
        # Only these variables are forwarded, so that no key or token leaves this machine.
        self._host = actor.remote(
            sys.path, {k: os.getenv(k, value) for k, value in DEFAULT_ENV.items()}
        )

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        future: Future[Any] = getattr(self._host, method).remote(*arguments).future()
        return future

    def kill(self) -> None:
        import ray

        ray.kill(self._host)


def _unreachable(address: str, error: Exception) -> BadInputError:
    return BadInputError(
        f"replicas.ray: no Ray cluster answers at {address} ({one_line(error)}). Start one with "
        "`ray start --head`, give its address as host:port, and put any token in RAY_AUTH_TOKEN."
    )
