"""The processes of one training run, and the little that they tell each other.

The first runs the stage as it would alone. The others do what it hands them, and write nothing.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from driftline.distributed.process import end_at_once

T = TypeVar("T")

_PATIENCE = timedelta(days=7)
"""The first may sample or read for hours. If a rank dies, torchrun ends the others."""
_LAUNCHERS_VARIABLES = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("TORCHELASTIC_", "PMI_", "OMPI_COMM_WORLD_", "MV2_COMM_WORLD_"),
)


@dataclass(frozen=True)
class Ranks:
    """Every rank must call `gather` and `from_first` in the same order."""

    index: int = 0
    count: int = 1

    @classmethod
    def current(cls) -> "Ranks":
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else cls()

    @classmethod
    def join(cls) -> "Ranks":
        """In a process that torchrun started, before it uses a GPU."""
        local, visible = int(os.environ["LOCAL_RANK"]), os.environ.get("CUDA_VISIBLE_DEVICES")
        if on_gpu := torch.cuda.device_count() > 0:
            os.environ["CUDA_VISIBLE_DEVICES"] = (
                visible.split(",")[local] if visible else f"{local}"
            )
        dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo", timeout=_PATIENCE)
        # Trainer would deal out rows by count. Believing itself alone, each rank reads the whole
        # step, in the order of a run on one device, and takes its share by tokens.
        for name in [name for name in os.environ if name.startswith(_LAUNCHERS_VARIABLES)]:
            del os.environ[name]
        return cls.current()

    @property
    def is_first(self) -> bool:
        return self.index == 0

    def gather(self, value: T) -> list[T]:
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def from_first(self, make: Callable[[], T]) -> T:
        """Only the first rank calls `make`."""
        box: list[Any] = [make() if self.is_first else None]
        if self.count > 1:
            dist.broadcast_object_list(box)
        value: T = box[0]
        return value

    def hand_out(self, work: Callable[[], None] | None) -> None:
        """On the first rank: has the others call `work`, or with None, lets them go."""
        self.from_first(lambda: work)

    def follow(self) -> None:
        """All that the other ranks do."""
        work: Callable[[], None] | None
        while work := self.from_first(lambda: None):
            work()

    def leave(self) -> NoReturn:
        if self.is_first:
            self.hand_out(None)
        dist.destroy_process_group()
        # A gloo thread may still be freeing the last message, and would abort a closing Python.
        end_at_once()
