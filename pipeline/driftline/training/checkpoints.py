"""Marks complete checkpoints, since Trainer would resume from a half-written or damaged one."""

import json
import shutil
import time
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from transformers import PreTrainedModel, TrainerCallback

from driftline.core import progress
from driftline.core.errors import DriftlineError
from driftline.store.artifacts import file_problem, sync_and_digest
from driftline.store.files import write_text
from driftline.store.manifests import FileRecord
from driftline.training.ranks import Ranks

_MARKER = "whole"
_FILES = TypeAdapter(dict[str, FileRecord])


class Checkpoints(TrainerCallback):  # type: ignore[misc]
    """Asks for a checkpoint every so many minutes, and lists its files once they are on disk."""

    def __init__(self, minutes: float, ranks: Ranks) -> None:
        self._seconds, self._ranks = 60 * minutes, ranks
        self._last = time.monotonic()

    def on_init_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if isinstance(model, PreTrainedModel):  # and not an adapter
            # Some weights of MoE and multimodal models are named differently on the Hub. Trainer
            # would save them under those names, and silently skip them when it resumes.
            model.save_pretrained = partial(model.save_pretrained, save_original_format=False)
            model.register_load_state_dict_post_hook(partial(_require_all_loaded, args.output_dir))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step < state.max_steps:
            control.should_save |= not state.epoch.is_integer() and self._is_due()
        elif args.eval_strategy == "steps":  # the last step need not be a multiple of the interval
            control.should_evaluate = True
            control.should_save |= args.load_best_model_at_end

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # An epoch's last step is saved only now, after validation, which a resume would skip.
        control.should_save |= state.global_step < state.max_steps and self._is_due()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        folder = Path(args.output_dir) / f"checkpoint-{state.global_step}"
        if self._ranks.is_first:
            write_text(folder / _MARKER, _FILES.dump_json(sync_and_digest(folder)).decode())
        self._last = time.monotonic()

    def _is_due(self) -> bool:
        return self._ranks.from_first(lambda: time.monotonic() - self._last) >= self._seconds


def last_whole_checkpoint(folder: Path, *, needs_the_best: bool) -> Path | None:
    """The checkpoint to resume from. Half-written and damaged ones are removed."""
    newest = None
    for checkpoint in sorted(folder.glob("checkpoint-*"), key=lambda p: int(p.name.split("-")[-1])):
        is_marked = (checkpoint / _MARKER).exists()
        problem = is_marked and (_damage(checkpoint) or (needs_the_best and _lost_best(checkpoint)))
        if problem:
            progress.warn(f"{checkpoint} is discarded: {problem}.")
        if is_marked and not problem:
            newest = checkpoint
        else:
            shutil.rmtree(checkpoint)
    return newest


def _require_all_loaded(folder: str, _: Any, report: Any) -> None:
    if report.unexpected_keys:
        raise DriftlineError(
            f"The checkpoint has weights that the model lacks, such as {report.unexpected_keys[0]}."
            f" Delete the checkpoint-* folders in {folder} to train from the start."
        )


def _lost_best(checkpoint: Path) -> str | None:
    best = json.loads((checkpoint / "trainer_state.json").read_bytes()).get("best_global_step")
    is_lost = best and not checkpoint.with_name(f"checkpoint-{best}").is_dir()
    return "the best one before it is gone" if is_lost else None


def _damage(checkpoint: Path) -> str | None:
    try:
        files = _FILES.validate_json((checkpoint / _MARKER).read_bytes())
    except ValueError:
        return "its list of files cannot be read"
    for name, record in files.items():
        if problem := file_problem(checkpoint / name, record):
            return f"{name} {problem}"
    return None
