"""The settings that spread a stage over several processes. None of them changes a key."""

import shlex
import shutil
import socket
import sys
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from driftline.core.concurrency import usable_cores
from driftline.core.errors import BadInputError
from driftline.core.spec import Spec

DEFAULT_ENV = {
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # forking a process with threads can deadlock
    "VLLM_NO_USAGE_STATS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "TOKENIZERS_PARALLELISM": "false",
}
"""Environment variables for every process that we start, unless the user has set them."""
_RENDEZVOUS_PORT = 29400


def _check_count(given: Any) -> Any:
    if given != "auto" and not (type(given) is int and given >= 1):
        raise ValueError(f"expected a whole number from 1 or `auto`, not {given!r}")
    return given


Count = Annotated[int | Literal["auto"], BeforeValidator(_check_count)]


@dataclass(frozen=True)
class Service:
    """The function that a replica applies to each work item, once it has loaded its model."""

    work: Callable[[Any], Any]
    concurrency: int = 1
    """How many items the replica works on at once, each in its own thread."""


@dataclass(frozen=True)
class Replicas:
    """How many replicas a job gets, and the GPUs and CPUs of each."""

    count: Count
    gpus: int
    cpus: int
    ray: str | None


class ReplicasSpec(Spec):
    sample: Count | None = None
    score: Count | None = None
    ray: str | None = Field(default=None, min_length=1)
    cpus: int = Field(default=1, ge=1)

    @model_validator(mode="after")
    def _check_ray_is_used(self) -> Self:
        if self.ray and not (self.sample or self.score):
            raise ValueError("nothing would run on the cluster. Set `sample` or `score` as well")
        return self

    def cluster_for(self, stages: Collection[str]) -> str | None:
        """The Ray cluster's address, if any of these stages would run there."""
        counts = {"sample": self.sample, "evaluate": self.sample, "score": self.score}
        return self.ray if any(map(counts.get, stages)) else None

    def of(self, stage: Literal["sample", "score"], gpus: int) -> Replicas | None:
        count = self.sample if stage == "sample" else self.score
        return Replicas(count, gpus, self.cpus, self.ray) if count else None


class LaunchSpec(Spec):
    """How torchrun starts the ranks of a training run."""

    processes: Count = 1
    strategy: Literal["ddp", "fsdp"] = "ddp"
    nodes: int = Field(default=1, ge=1)
    each_node: list[str] = []
    rendezvous: str | None = None

    @field_validator("each_node", mode="before")
    @classmethod
    def _split_command(cls, given: Any) -> Any:
        return shlex.split(given) if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check_nodes(self) -> Self:
        if (self.nodes > 1) != bool(self.each_node):
            raise ValueError(
                "several nodes need both `nodes` and `each_node`, a command that runs another "
                "once on each of them, such as `srun --ntasks-per-node=1`"
            )
        return self

    @property
    def is_alone(self) -> bool:
        return self.processes == 1 and self.nodes == 1

    def check(self, gpus: int) -> None:
        """Raises BadInputError if the ranks cannot start. `gpus` counts this machine's only."""
        if self.each_node and not shutil.which(self.each_node[0]):
            raise BadInputError(f"train.launch.each_node: there is no program {self.each_node[0]}.")
        fits = gpus > 0 if self.processes == "auto" else not 0 < gpus < self.processes
        if self.nodes == 1 and not fits:
            raise BadInputError(
                f"train.launch.processes is {self.processes}, and this machine has {gpus} GPU(s). "
                f"Set it to {gpus or 'a number'}."
            )

    def variables(self) -> dict[str, str]:
        """Environment variables with which one machine's ranks share its cores and loopback."""
        if self.is_alone or self.nodes > 1:
            return {}
        threads = 1 if self.processes == "auto" else len(usable_cores()) // self.processes
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        return {"OMP_NUM_THREADS": str(max(1, threads)), "GLOO_SOCKET_IFNAME": loopback}

    def torchrun(self) -> list[str]:
        """The torchrun command line, to be followed by the command that each rank runs."""
        rendezvous = ["--standalone", "--local-addr=127.0.0.1"]
        if self.nodes > 1:
            endpoint = self.rendezvous or f"{socket.getfqdn()}:{_RENDEZVOUS_PORT}"
            rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}"]
            rendezvous += [f"--rdzv-id={uuid.uuid4().hex}"]
        processes = "gpu" if self.processes == "auto" else self.processes
        return [
            *self.each_node,
            *(sys.executable, "-P", "-m", "torch.distributed.run", *rendezvous),
            *(f"--nnodes={self.nodes}", f"--nproc-per-node={processes}", "--no-python"),
        ]
