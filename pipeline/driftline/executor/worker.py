"""Runs jobs that load a model in a worker process, which frees the GPU when it ends.

The worker leads a process group, so that an engine's children end with it. It and its parent talk
through files in one folder, which also works where torchrun has started it on other nodes.
"""

import fcntl
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from driftline.core.errors import DriftlineError, one_line
from driftline.core.processes import import_path
from driftline.distributed.placement import DEFAULT_ENV, LaunchSpec, Service
from driftline.distributed.process import HUGE_PAGES
from driftline.executor.checks.models import check_models
from driftline.executor.plan import Project
from driftline.recipe.loading import RecipeText
from driftline.store.artifacts import Artifact
from driftline.store.files import write_bytes
from driftline.store.jobs import Job

REQUEST, DONE, FAILURE = "request", "done", "failure"
PARENT = "parent"
"""A file that the parent keeps locked. The worker kills itself once the lock is released."""
POLL_SECONDS = 0.05

_idle: ContextVar[list["_Worker"] | None] = ContextVar("idle", default=None)


@dataclass(frozen=True)
class WorkerRequest:
    """Check the stages in `check`, or build the job whose key is `build`.

    It is plain data, from which any process can plan the same job.
    """

    text: RecipeText
    store: Path
    tasks: Artifact
    check: Sequence[str] = ()
    build: str | None = None
    launch: LaunchSpec = field(default_factory=LaunchSpec)

    def execute(self) -> None:
        project = Project(self.text, self.store)
        if self.check:
            from driftline.executor.estimate.fitting import check_fit  # which imports torch

            recipe = project.settled(self.tasks)
            check_models(recipe, project.nearest_policy, self.tasks, self.check)
            check_fit(project, self.tasks, self.check)
        if self.build:
            project.store.build(self._job(project), self._service)

    def _service(self, *setup: Any) -> AbstractContextManager[Service]:
        """Starts the job's service in a replica. An equal key means the same model and plug-ins."""
        if not self.tasks.path.is_dir():
            raise DriftlineError(f"A replica cannot see the store {self.store}. Mount it there.")
        job = self._job(Project(self.text, self.store))
        assert job.service
        return job.service(*setup)

    def _job(self, project: Project) -> Job:
        for step in project.possible_steps(self.tasks):
            for job in step.jobs:
                if job.key == self.build:
                    return job
        raise DriftlineError(
            "A model or plug-in file changed during the run, or differs between nodes. Run again."
        )


def run_in_worker(request: WorkerRequest) -> None:
    with reusing_workers() as idle:
        can_reuse = idle and request.launch.is_alone
        worker = idle.pop() if can_reuse else _Worker(request.launch, request.store)
        with ExitStack() as ending:
            ending.push(worker)
            if worker.execute(request):
                idle.append(worker)
                ending.pop_all()


@contextmanager
def reusing_workers() -> Iterator[list["_Worker"]]:
    """In this block, a worker with no GPU to free is reused, which saves importing torch again."""
    if (idle := _idle.get()) is not None:
        yield idle
        return
    token = _idle.set(idle := [])
    try:
        yield idle
        for worker in idle:
            worker.execute(None)
    finally:
        _idle.reset(token)
        for worker in idle:
            worker.close()


class _Worker(ExitStack):
    def __init__(self, launch: LaunchSpec, store: Path) -> None:
        super().__init__()
        self._is_alone = launch.is_alone
        shared = store / "locks" if launch.nodes > 1 else None
        folder = tempfile.TemporaryDirectory(None, "driftline-", shared, ignore_cleanup_errors=True)
        self._folder = Path(self.enter_context(folder))
        fcntl.flock(self.enter_context((self._folder / PARENT).open("w")), fcntl.LOCK_EX)
        command = [sys.executable, "-P", "-m", "driftline.executor.worker_main", str(self._folder)]
        # The bars for downloads and weights would flood a log file.
        bars = {} if os.isatty(2) else {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        defaults = DEFAULT_ENV | HUGE_PAGES | bars | launch.variables()
        process = subprocess.Popen(
            command if launch.is_alone else [*launch.torchrun(), *command, "--rank"],
            stdin=subprocess.DEVNULL,
            stdout=2,  # libraries print, and standard output is for results
            env=defaults | os.environ | {"PYTHONPATH": import_path()},
            start_new_session=True,
        )
        self._process = self.enter_context(process)
        self.callback(self._kill)

    def execute(self, request: WorkerRequest | None) -> bool:
        """Runs a request, and returns whether the worker can take another. None ends it."""
        done, failure = self._folder / DONE, self._folder / FAILURE
        write_message(self._folder / REQUEST, request)
        # Not wait(): polars' SIGINT handler restarts that call, which would mute Ctrl-C.
        while (status := self._process.poll()) is None:
            if done.exists():
                done.unlink()
                return True
            if not self._is_alone and failure.exists():  # the other ranks would wait for ever
                break
            time.sleep(POLL_SECONDS)
        if failure.exists():
            raise pickle.loads(failure.read_bytes())
        if request and status:
            killed = "was killed, perhaps for lack of memory"
            cause = killed if status < 0 else "failed, as shown above"
            raise DriftlineError(
                f"The stage's process {cause} (status {status}). Finished work is kept: run again "
                "to resume."
            )
        return False

    def _kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)


def write_message(file: Path, message: object) -> None:
    write_bytes(file, pickle.dumps(message))


def storage_failure(error: OSError) -> DriftlineError:
    return DriftlineError(
        f"A file operation failed ({one_line(error)}). Finished work is kept: check the store's "
        "path, permissions and free space, and run again."
    )
