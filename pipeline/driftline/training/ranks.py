"""The ranks (processes) of a distributed training run, and the messages between them.

Rank 0 runs the stage as it would alone. The others run the work that it sends, and write nothing.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from driftline.distributed.process import fast_exit

T = TypeVar("T")

_TIMEOUT = timedelta(days=7)
"""The others wait for hours while rank 0 samples or reads. If a rank dies, torchrun ends all."""
_LAUNCHERS_VARIABLES = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("TORCHELASTIC_", "PMI_", "OMPI_COMM_WORLD_", "MV2_COMM_WORLD_"),
)


@dataclass(frozen=True)
class Ranks:
    """This process's rank. All ranks must call `gather` and `from_first` in the same order."""

    index: int = 0
    count: int = 1

    @classmethod
    def current(cls) -> "Ranks":
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else cls()

    @classmethod
    def join(cls) -> "Ranks":
        """Joins the process group that torchrun started. Call it before anything uses a GPU."""
        local, visible = int(os.environ["LOCAL_RANK"]), os.environ.get("CUDA_VISIBLE_DEVICES")
        if on_gpu := torch.cuda.device_count() > 0:
            os.environ["CUDA_VISIBLE_DEVICES"] = (
                visible.split(",")[local] if visible else f"{local}"
            )
        dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo", timeout=_TIMEOUT)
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
        """Calls `make` on rank 0, and broadcasts the result."""
        box: list[Any] = [make() if self.is_first else None]
        if self.count > 1:
            dist.broadcast_object_list(box)
        value: T = box[0]
        return value

    def hand_out(self, work: Callable[[], None] | None) -> None:
        """On rank 0, sends `work` for the other ranks to call. None tells them to stop."""
        self.from_first(lambda: work)

    def follow(self) -> None:
        """The main loop of the other ranks: calls each piece of work that rank 0 sends."""
        work: Callable[[], None] | None
        while work := self.from_first(lambda: None):
            work()

    def leave(self) -> NoReturn:
        if self.is_first:
            self.hand_out(None)
        dist.destroy_process_group()
        # A gloo thread may still be freeing the last message, and would abort a closing Python.
        fast_exit()
