"""Work that holds a model runs in a process of its own, which frees the GPU when it ends.

The worker leads a process group, so that an engine's children end with it, and it ends that group
itself if its parent dies.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from driftline.checks.models import check_models
from driftline.errors import DriftlineError, one_line
from driftline.plan import Project
from driftline.recipe.loading import RecipeText
from driftline.store.artifacts import Artifact
from driftline.store.rows import read_tasks

_DEFAULT_ENVIRONMENT = {
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # forking a process with threads can deadlock
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "TOKENIZERS_PARALLELISM": "false",
}


@dataclass(frozen=True)
class Order:
    """Check the stages in `check`, or build the job whose key is `build`."""

    text: RecipeText
    store: Path
    tasks: Artifact
    check: Sequence[str] = ()
    build: str | None = None

    def carry_out(self) -> None:
        project = Project(self.text, self.store)
        if self.check:
            recipe, tasks = project.settled(self.tasks), read_tasks(self.tasks)
            check_models(recipe, project.nearest_policy, tasks, self.check)
        if self.build:
            steps = project.possible_steps(self.tasks)
            job = next(
                (step.job for step in steps if step.job and step.job.key == self.build), None
            )
            if job is None:
                raise DriftlineError("A model or plug-in file changed during the run. Run again.")
            project.store.build(job)


def run_in_worker(order: Order) -> None:
    with tempfile.TemporaryDirectory(prefix="driftline-") as folder:
        request, failure = Path(folder, "request"), Path(folder, "failure")
        request.write_bytes(pickle.dumps(order))
        # The same import path, so that the worker finds the same plug-in modules.
        import_path = os.pathsep.join(entry or str(Path.cwd()) for entry in sys.path)
        with subprocess.Popen(
            [sys.executable, "-P", "-c", "import driftline.worker as w; w.serve()", folder],
            stdin=subprocess.PIPE,
            stdout=2,  # libraries print, and standard output is for results
            env=_DEFAULT_ENVIRONMENT | os.environ | {"PYTHONPATH": import_path},
            start_new_session=True,
        ) as process:
            try:
                # Not wait(): polars' SIGINT handler restarts that call, which would mute Ctrl-C.
                while (status := process.poll()) is None:
                    time.sleep(0.05)
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
        if failure.exists():
            raise pickle.loads(failure.read_bytes())
    if status != 0:
        cause = "was killed, perhaps for lack of memory" if status < 0 else "failed, as shown above"
        raise DriftlineError(
            f"The stage's process {cause} (status {status}). Finished work is kept: run again to "
            "resume."
        )


def serve() -> None:
    folder = Path(sys.argv[1])
    threading.Thread(target=_die_with_parent, daemon=True).start()
    order: Order = pickle.loads((folder / "request").read_bytes())
    try:
        from transformers.utils import logging

        if not sys.stderr.isatty():  # its bars for downloads and weights would flood a log file
            logging.disable_progress_bar()
        order.carry_out()
    except (DriftlineError, OSError) as error:
        failure = error if isinstance(error, DriftlineError) else storage_failure(error)
        (folder / "failure").write_bytes(pickle.dumps(failure))


def storage_failure(error: OSError) -> DriftlineError:
    return DriftlineError(
        f"A file operation failed ({one_line(error)}). Finished work is kept: check the store's "
        "path, permissions and free space, and run again."
    )


def _die_with_parent() -> None:
    os.read(0, 1)  # returns only once the parent's end of the pipe has closed
    os.killpg(0, signal.SIGKILL)
