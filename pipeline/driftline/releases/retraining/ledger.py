"""A recipe's retraining state: its champions, the link to the current one, and the cycle log."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from driftline.core.errors import DriftlineError, one_line
from driftline.store.files import sync, write_text
from driftline.store.locks import locked
from driftline.store.manifests import FORMAT_VERSION, read_versioned
from driftline.store.releases import Releases, as_name, release_in

Record = dict[str, Any]
Outcome = Literal["promoted", "refused", "diverged", "unchanged"]
CHANGES = ("promoted", "rolled_back")
"""The outcomes that change the champion."""


class Decision(BaseModel):
    """The outcome of the last cycle that reached one."""

    training: str
    gate: str
    """The fingerprints of the candidate's training and of the gate that judged it."""
    outcome: Outcome


class State(BaseModel):
    format_version: int = FORMAT_VERSION
    champions: list[str] = []
    """Their releases' names, with the current champion last."""
    withdrawn: list[str] = []
    """The digests of the weights that were rolled back."""
    last: Decision | None = None
    unlogged: Record | None = None
    """The record of a change that a crash may have left half made."""
    unheard: list[Record] = []
    """The records of promotions and rollbacks that the hook has yet to hear of."""
    refused: list[str] = []
    """The digests of the evaluations that have spent the error budget since the last promotion."""

    @property
    def champion(self) -> str | None:
        return self.champions[-1] if self.champions else None

    def decision_on(self, evidence: str) -> int:
        """The decision's number. Judging the same scores again, by other limits, spends nothing."""
        return [*self.refused, evidence].index(evidence) + 1


class Ledger:
    """The state file is the truth. The link and the log are updated from it, even after a crash."""

    def __init__(self, store: Path, recipe_name: str) -> None:
        name, self.releases = as_name(recipe_name), Releases(store)
        folder = store.absolute() / "retrain" / name
        self.link = store.absolute() / "champions" / name
        self.log, self.cycle_lock = folder / "cycles.jsonl", folder / "cycle.lock"
        self.hook_lock = folder / "hook.lock"
        self._file, self._lock = folder / "state.json", folder / "state.lock"

    @contextmanager
    def state(self) -> Iterator[State]:
        """Yields the state under its own lock, so that a rollback need not wait for a cycle."""
        with locked(self._lock):
            state = self._read()
            self._update_link_and_log(state)
            yield state

    def commit(self, state: State, record: Record) -> None:
        """Saves the state and logs the record. Call it inside `with ledger.state()`."""
        state.unlogged = record
        state.unheard += [record] if record["outcome"] in CHANGES else []
        self._write(state)
        self._update_link_and_log(state)

    def unheard(self) -> list[Record]:
        with self.state() as state:
            return state.unheard

    def mark_heard(self, count: int) -> None:
        with self.state() as state:
            del state.unheard[:count]
            self._write(state)

    def append(self, record: Record) -> None:
        """Logs a cycle that changed nothing. It works even if the state file is damaged."""
        with locked(self._lock):
            self._append(record)

    def _write(self, state: State) -> None:
        write_text(self._file, state.model_dump_json(indent=1))

    def _read(self) -> State:
        try:
            return State.model_validate(read_versioned(self._file.read_bytes(), self._file))
        except FileNotFoundError:
            if self.link.is_symlink():
                return State(champions=[self.link.readlink().name])
            copy = release_in(self.link)
            return State(champions=[copy.manifest.key] if copy else [])
        except ValueError as error:
            raise DriftlineError(
                f"{self._file} is damaged ({one_line(error)}). Restore it, or delete it to go on "
                "from the current champion without its history."
            ) from error

    def _update_link_and_log(self, state: State) -> None:
        if state.champion:
            self._point_at(Path("..", self.releases.folder.name, state.champion))
        if state.unlogged:
            if not self.log.exists() or log_line(state.unlogged) not in self.log.read_bytes():
                self._append(state.unlogged)
            state.unlogged = None
            self._write(state)

    def _point_at(self, target: Path) -> None:
        if self.link.is_symlink() and self.link.readlink() == target:
            return
        self.link.parent.mkdir(exist_ok=True)
        aside = self.link.with_name(f".{uuid.uuid4().hex}")
        aside.symlink_to(target)
        if self.link.is_dir() and not self.link.is_symlink():
            self._clear_copy()
        aside.replace(self.link)
        sync(self.link.parent)

    def _clear_copy(self) -> None:
        """A store that was copied with its links resolved has a release in the link's place."""
        if (copy := release_in(self.link)) is None:
            raise DriftlineError(f"{self.link} is a folder, and no champion. Move it elsewhere.")
        original = self.releases.folder / copy.manifest.key
        is_spare = original.exists()
        moved = self.link.with_name(f".{uuid.uuid4().hex}") if is_spare else original
        moved.parent.mkdir(exist_ok=True)
        self.link.rename(moved)
        if is_spare:
            shutil.rmtree(moved)

    def _append(self, record: Record) -> None:
        with self.log.open("a+b") as log:
            # A full disk may have left half a line, which must not spoil the next.
            is_torn = log.tell() and os.pread(log.fileno(), 1, log.tell() - 1) != b"\n"
            log.write(b"\n" * is_torn + log_line(record))
        sync(self.log)


def log_line(record: Record) -> bytes:
    return f"{json.dumps(record)}\n".encode()
