"""File locks. The system frees one when its process ends, however it ends."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from driftline.core import progress


@contextmanager
def locked(file: Path, waiting: str | None = None) -> Iterator[None]:
    """Waits its turn, and says `waiting` if it has to."""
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
    lock = FileLock(file)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        is_ours = False
    else:
        is_ours = True
    try:
        yield is_ours
    finally:
        lock.release()


def is_locked(file: Path) -> bool:
    if not file.exists():
        return False
    with locked_if_free(file) as is_ours:
        return not is_ours
