"""Runs `retrain.hook`, and sees to it that the hook hears of every change of champion."""

import os
import signal
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from driftline.core import progress
from driftline.recipe.retraining import HookSpec
from driftline.releases.retraining.ledger import Ledger, Record, log_line
from driftline.store.locks import locked_if_free


@dataclass(frozen=True)
class Hook:
    spec: HookSpec
    folder: Path

    def catch_up(self, ledger: Ledger) -> None:
        """Tells of the changes that it has not heard, in order. One that it fails on stays due.

        The lock is not waited for, since the hook itself may run `driftline rollback`.
        """
        failed: list[Record] = []
        with locked_if_free(ledger.hook_lock) as is_ours:
            while is_ours and (due := ledger.unheard()[len(failed) :]):
                if not self.tell(due[0]):
                    failed.append(due[0])
                    continue
                for record in failed:  # or it would learn of an old champion last
                    progress.warn(
                        f"retrain.hook has missed {record['champion']}, which is replaced."
                    )
                ledger.mark_heard(len(failed) + 1)
                failed = []

    def tell(self, record: Record) -> bool:
        """Passes the record on standard input, never in the command. A failure only warns."""
        if problem := self.spec.hook and self._run(self.spec.hook, record):
            progress.warn(f"retrain.hook {problem}.")
        return not problem

    def _run(self, command: str | list[str], record: Record) -> str | None:
        try:
            with subprocess.Popen(
                command,
                shell=isinstance(command, str),
                cwd=self.folder,
                env=os.environ | {"DRIFTLINE_OUTCOME": record["outcome"]},
                stdin=subprocess.PIPE,
                stdout=2,
                start_new_session=True,
            ) as process:
                try:
                    process.communicate(log_line(record), self.spec.hook_timeout)
                finally:
                    if process.returncode is None:
                        with suppress(ProcessLookupError):
                            os.killpg(process.pid, signal.SIGKILL)
        except subprocess.TimeoutExpired:
            return f"was stopped after {self.spec.hook_timeout:g} s (retrain.hook_timeout)"
        except OSError as error:
            return f"could not be started ({error.strerror}). Check its path"
        return f"failed with the status {process.returncode}" if process.returncode else None
