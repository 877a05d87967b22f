"""Logs on their way into the store, kept on disk so that a source may be larger than memory."""

import pickle
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

_TABLES = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA cache_size = -200000;
CREATE TABLE logs (trajectory_id TEXT UNIQUE, task_id TEXT, place BLOB, row BLOB);
CREATE INDEX by_task ON logs (task_id, trajectory_id);
CREATE TABLE copies (name TEXT PRIMARY KEY, count INTEGER);
CREATE TABLE answers (task_id TEXT PRIMARY KEY, answer TEXT, place BLOB);
"""


class Spool:
    """Places are pickled, since a file's name need not be valid text."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._run = database.execute

    def count_copy(self, name: str) -> int:
        """How often this name has been counted, this time included."""
        self._run(
            "INSERT INTO copies VALUES (?, 1) ON CONFLICT (name) DO UPDATE SET count = count + 1",
            [name],
        )
        return int(self._run("SELECT count FROM copies WHERE name = ?", [name]).fetchone()[0])

    def add(self, row: dict[str, Any], place: str) -> str | None:
        """Takes a row of `logs`. If its id is taken, it gives the place of the other instead."""
        name = row["trajectory_id"]
        values = name, row["task_id"], pickle.dumps(place), pickle.dumps(row)
        if self._run("INSERT OR IGNORE INTO logs VALUES (?, ?, ?, ?)", values).rowcount:
            return None
        [other] = self._run("SELECT place FROM logs WHERE trajectory_id = ?", [name]).fetchone()
        return str(pickle.loads(other))

    def first_answer(self, task_id: str) -> tuple[str, str] | None:
        """With the place where it was given."""
        query = "SELECT answer, place FROM answers WHERE task_id = ?"
        found = self._run(query, [task_id]).fetchone()
        return (found[0], pickle.loads(found[1])) if found else None

    def add_answer(self, task_id: str, answer: str, place: str) -> None:
        self._run("INSERT INTO answers VALUES (?, ?, ?)", (task_id, answer, pickle.dumps(place)))

    def rows(self) -> Iterator[dict[str, Any]]:
        """By task, and then by id."""
        stored = self._run("SELECT row FROM logs ORDER BY task_id, trajectory_id")
        return (pickle.loads(row) for (row,) in stored)


@contextmanager
def spooling(file: Path) -> Iterator[Spool]:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.unlink(missing_ok=True)  # a killed run's
    try:
        with closing(sqlite3.connect(file)) as database:
            database.executescript(_TABLES)
            yield Spool(database)
    except sqlite3.OperationalError as error:  # how it reports a full disk
        raise OSError(f"{file}: {error}") from error
    finally:
        file.unlink(missing_ok=True)
