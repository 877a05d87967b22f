"""A copy of a float32 policy, rounded stochastically, for an engine that loads from files."""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from filelock import FileLock

from driftline.core.hashing import digest
from driftline.models.policy import Policy

_WHOLE = ".whole"


class RoundedCopy:
    """A temporary model folder. Replicas that start together get hard links to the same files.

    Otherwise eight replicas of a 7B model would need 240 GB of memory and 120 GB of disk.
    """

    def __init__(self, policy: Policy, dtype: str) -> None:
        from driftline.models.saving import write_rounded_copy

        shared, user = Path(gettempdir()), os.getuid()
        prefix = f"driftline-rounded-{digest(policy.spec.model, policy.identity(), dtype)}_"
        self._lock = FileLock(shared / f"driftline-rounding-{user}.lock")
        self._folder = TemporaryDirectory(prefix=prefix)
        self.path = Path(self._folder.name)
        with self._lock:
            whole = (mark.parent for mark in shared.glob(f"{prefix}*/{_WHOLE}"))
            if other := next((folder for folder in whole if folder.stat().st_uid == user), None):
                shutil.copytree(other, self.path, copy_function=os.link, dirs_exist_ok=True)
            else:
                write_rounded_copy(policy, self.path, dtype)
                (self.path / _WHOLE).touch()

    def delete_weights(self) -> None:
        """An engine that has started may still read the small files."""
        with self._lock:
            for file in (self.path / _WHOLE, *self.path.glob("*.safetensors")):
                file.unlink()

    def delete(self) -> None:
        self._folder.cleanup()
