"""The devices that a job runs on: this machine's, or those that a user names."""

import os
import re
from dataclasses import dataclass, replace

from driftline.core.concurrency import usable_cores
from driftline.core.errors import BadInputError

GB = 2**30
"""As makers of GPUs count it: a card of 80 GB holds about 80 of these."""
_GPUS = re.compile(r"\s*(\d+)\s*[x\u00d7*]\s*(\d+(?:\.\d+)?)\s*(?:gi?b?)?\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Hardware:
    gpus: int
    memory: float
    """The bytes of one GPU, or without any, of main memory."""
    has_bf16: bool

    @classmethod
    def here(cls) -> "Hardware":
        import torch

        from driftline.models.loading import has_bf16_gpu

        if gpus := torch.cuda.device_count():
            return cls(gpus, torch.cuda.get_device_properties(0).total_memory, has_bf16_gpu())
        return cls(0, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), False)

    @classmethod
    def named(cls, written: str) -> "Hardware":
        """From a count and each card's memory in GB, as in `8x80`."""
        found = _GPUS.fullmatch(written)
        if not (found and int(found[1]) and float(found[2])):
            raise BadInputError(
                f"--gpus: expected a count and each card's memory in GB, such as 8x80 or 1x24, "
                f"not '{written}'."
            )
        return cls(int(found[1]), float(found[2]) * GB, True)

    def part(self, gpu_share: float) -> "Hardware":
        """With that share of each GPU's memory."""
        return replace(self, memory=gpu_share * self.memory) if self.gpus else self

    @property
    def flops(self) -> float:
        """A typical rate of a whole pass on one device. Of a GPU only its memory is known."""
        return 45e9 * len(usable_cores()) if not self.gpus else 300e12 if self._is_large else 80e12

    @property
    def bandwidth(self) -> float:
        """Likewise, in bytes a second."""
        return 20e9 if not self.gpus else 2e12 if self._is_large else 0.7e12

    @property
    def _is_large(self) -> bool:
        return self.memory > 64 * GB

    def __str__(self) -> str:
        size = f"{self.memory / GB:.0f} GB"
        return f"{self.gpus} GPU(s) of {size}" if self.gpus else f"a CPU with {size} of memory"
