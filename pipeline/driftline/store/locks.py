"""File locks. The operating system frees a lock when its process ends, even after a kill."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from driftline.core import progress


@contextmanager
def locked(file: Path, waiting: str | None = None) -> Iterator[None]:
    """Holds the lock, and prints the message `waiting` if it has to wait for it."""
    with locked_if_free(file) as is_ours:
        if is_ours:
            yield
            return
    if waiting:
        progress.say(waiting)
    with FileLock(file):
        yield


@contextmanager
def locked_if_free(file: Path) -> Iterator[bool]:
    """Tries to take the lock without waiting, and yields whether that worked."""
    lock = FileLock(file)
    with suppress(Timeout):
        lock.acquire(blocking=False)
    try:
        yield lock.is_locked
    finally:
        lock.release()


def is_locked(file: Path) -> bool:
    if not file.exists():
        return False
    with locked_if_free(file) as is_ours:
        return not is_ours
