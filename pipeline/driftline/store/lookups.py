"""An on-disk cache of file digests and Hub commits, which keeps planning quick and keys stable."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from driftline.core.hashing import digest, file_digest
from driftline.store.files import write_text

_WORTH_REMEMBERING = 4 * 2**20
"""Smaller files hash in milliseconds, and rereading them catches even a same-instant edit."""


class Lookups:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def knows(self, question: object) -> bool:
        return (self._folder / digest(question)).is_file()

    def remember(self, question: object, answer: Callable[[], str]) -> str:
        note = self._folder / digest(question)
        with suppress(OSError):
            return note.read_text()
        found = answer()
        with suppress(OSError):  # a read-only store can still be planned against
            write_text(note, found)
        return found

    def holds(self, question: object, test: Callable[[], bool]) -> bool:
        """`remember`, for a yes or a no."""
        return bool(self.remember(question, lambda: "yes" * test()))

    def refresh(self, question: object, answer: Callable[[], str]) -> None:
        write_text(self._folder / digest(question), answer())

    def file_digest(self, path: Path) -> str:
        stat = path.stat()
        if stat.st_size < _WORTH_REMEMBERING:
            return file_digest(path)
        question = ("file", str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        return self.remember(question, lambda: file_digest(path))
