"""Records which artifacts are in use, so that `gc` keeps them.

A running command holds a claim, and each recipe's latest run leaves a note. Both list store paths.
"""

import json
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from driftline.core.errors import DriftlineError
from driftline.core.hashing import digest
from driftline.store.files import write_text
from driftline.store.jobs import Store
from driftline.store.locks import is_locked, locked

Stages = Mapping[str, list[str]]
Owner = tuple[object, object]
"""Identifies a run: its recipe or retraining schedule, and which of that one's runs it is."""


def sweep_lock(store: Store) -> Path:
    """The lock held while `gc` chooses what to remove, and while folders are added to a claim."""
    return store.lock("sweep")


class Claim(ExitStack):
    """Keeps `gc` from removing a running command's artifacts. It ends with the process."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = store
        self._note = store.root / "running" / f"{uuid.uuid4().hex}.json"
        self._names: set[str] = set()

    def add(self, folders: Iterable[Path]) -> bool:
        """Claims folders. True if any is new: `gc` may just have removed it, so look again."""
        paths = (folder for folder in folders if folder.is_relative_to(self._store.root))
        names = self._names | {path.relative_to(self._store.root).as_posix() for path in paths}
        if names == self._names:
            return False
        with locked(sweep_lock(self._store)):
            if not self._names:
                lock = self._note.with_suffix(".lock")
                self.callback(lock.unlink, missing_ok=True)
                self.enter_context(locked(lock))
                self.callback(self._note.unlink, missing_ok=True)
            write_text(self._note, json.dumps(sorted(names)))
        self._names = names
        return True


def claimed(store: Store) -> Iterator[str]:
    for note in (store.root / "running").glob("*.json"):
        if is_locked(note.with_suffix(".lock")):
            with suppress(FileNotFoundError):  # its command has just ended
                yield from json.loads(note.read_bytes())


def clear_lapsed_claims(store: Store) -> None:
    for lock in (store.root / "running").glob("*.lock"):
        if not is_locked(lock):
            lock.with_suffix(".json").unlink(missing_ok=True)
            lock.unlink(missing_ok=True)


def note_run(store: Store, owner: Owner, finished: Stages, begun: Stages) -> None:
    """Records a run's artifacts. A stage's earlier ones stay listed until it has finished."""
    note = _note_of(store, owner)
    before: dict[str, list[str]] = {}
    with suppress(OSError, ValueError):
        before = json.loads(note.read_bytes())
    grown = {stage: sorted({*before.get(stage, ()), *names}) for stage, names in begun.items()}
    if (after := {**before, **grown, **finished}) != before:
        with suppress(OSError):  # a finished run can be repeated on a read-only store
            write_text(note, json.dumps(after))


def forget_runs(store: Store, schedule: object, *, but: Iterable[object]) -> None:
    kept = {_note_of(store, (schedule, part)) for part in but}
    for note in set(store.root.glob(f"latest/{digest(schedule)}-*.json")) - kept:
        note.unlink(missing_ok=True)


def in_latest_runs(store: Store, recipe: str | None = None) -> Iterator[str]:
    for note in store.root.glob(f"latest/{digest(recipe) if recipe else ''}*.json"):
        try:
            stages = json.loads(note.read_bytes())
        except FileNotFoundError:
            continue
        except ValueError as error:
            raise DriftlineError(f"{note} is damaged. Delete it, and run its recipe.") from error
        yield from (name for names in stages.values() for name in names)


def _note_of(store: Store, owner: Owner) -> Path:
    return store.root / "latest" / f"{'-'.join(map(digest, owner))}.json"
