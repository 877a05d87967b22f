"""For tests that kill a run: a place to hold it, and which of its processes still run."""

import time
from contextlib import suppress
from pathlib import Path

import psutil

from driftline import Environment


class Stuck(Environment):
    """Notes that the policy has replied, and never responds."""

    note: str

    def respond(self, task, turns):
        Path(self.note).touch()
        time.sleep(600)


def survivors(processes, seconds=20):
    """The names of those that do not end in time, which are then killed."""
    deadline = time.monotonic() + seconds
    while (alive := list(filter(_is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.02)
    names = []
    for process in alive:
        with suppress(psutil.NoSuchProcess):
            names.append(process.name())
            process.kill()
    return names


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
