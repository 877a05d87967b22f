"""Runs that SIGKILL ends at a chosen moment. Each is forked with its libraries already imported."""

import multiprocessing
import os
import signal
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["driftline.training.fit", "support.workspace", "support.scripted"])


@dataclass
class Moment:
    """`delay` seconds after a stage's `count`-th file operation, or at its manifest if sooner."""

    folder: Path
    count: int
    delay: float

    def watch(self, event, arguments):
        if event not in ("open", "os.mkdir", "os.rename", "os.remove"):
            return
        path = str(arguments[0])
        is_reading = event == "open" and path.endswith("/manifest.json")
        if is_reading or not path.startswith(f"{self.folder}/"):
            return
        self.count -= 1
        if event == "os.rename" and str(arguments[1]).endswith("/manifest.json"):
            _die()
        if self.count == 0:
            threading.Timer(self.delay, _die).start() if self.delay else _die()


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def _run(workspace, settings, moment):
    if moment:
        sys.addaudithook(moment.watch)
    if "retrain" in settings:
        workspace.cycle(settings).run()
    else:
        workspace.release(None, settings, model=True)


def start_run(workspace, settings, moment=None):
    """From the tasks to a released model, or with a `retrain` section, to a champion."""
    process = _FORKS.Process(target=_run, args=(workspace, settings, moment))
    process.start()
    return process
