"""Checkpoints that are known to be whole. Trainer writes them in place and trusts the newest."""

import shutil
import time
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from driftline.store.files import sync, write_text

_WHOLE = "whole"


class Checkpoints(TrainerCallback):  # type: ignore[misc]
    """Asks for a checkpoint every so many minutes, and marks each once it is on disk."""

    def __init__(self, minutes: float) -> None:
        self._seconds = 60 * minutes
        self._last = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step < state.max_steps:
            control.should_save |= time.monotonic() - self._last >= self._seconds
        elif args.eval_strategy == "steps":  # the last step need not be a multiple of the interval
            control.should_evaluate = True
            control.should_save |= args.load_best_model_at_end

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        folder = Path(args.output_dir) / f"checkpoint-{state.global_step}"
        for file in folder.rglob("*"):
            sync(file)
        write_text(folder / _WHOLE, "")
        self._last = time.monotonic()


def last_whole_checkpoint(folder: Path) -> Path | None:
    """The checkpoint to resume from. Half-written ones are removed."""
    whole = []
    for checkpoint in folder.glob("checkpoint-*"):
        if (checkpoint / _WHOLE).exists():
            whole.append(checkpoint)
        else:
            shutil.rmtree(checkpoint)
    return max(whole, key=lambda path: int(path.name.rpartition("-")[2]), default=None)
