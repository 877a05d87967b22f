"""Runs the user's `retrain.hook` command after a cycle."""

import json
import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from driftline.core import progress
from driftline.recipe.retraining import HookSpec
from driftline.releases.retraining.ledger import Record


def notify(spec: HookSpec, record: Record, folder: Path) -> None:
    """Passes the record on standard input, never in the command. A failing hook only warns."""
    if spec.hook is None:
        return
    try:
        with subprocess.Popen(
            spec.hook,
            shell=isinstance(spec.hook, str),
            cwd=folder,
            env=os.environ | {"DRIFTLINE_OUTCOME": record["outcome"]},
            stdin=subprocess.PIPE,
            stdout=2,
            start_new_session=True,
        ) as process:
            try:
                process.communicate(f"{json.dumps(record)}\n".encode(), spec.hook_timeout)
            finally:
                if process.returncode is None:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
    except subprocess.TimeoutExpired:
        progress.warn(
            f"retrain.hook was stopped after {spec.hook_timeout:g} s (retrain.hook_timeout)."
        )
    except OSError as error:
        progress.warn(f"retrain.hook could not be started ({error.strerror}). Check its path.")
    else:
        if process.returncode:
            progress.warn(f"retrain.hook failed with the status {process.returncode}.")
