"""What training reports: a progress bar while it runs, and the `training_log` table."""

from statistics import fmean
from typing import Any

from transformers import TrainerCallback

from driftline.core import progress
from driftline.store.artifacts import Rows

_TIMINGS = ("runtime", "per_second", "flos")


def log_rows(state: Any, round_number: int) -> Rows:
    """The `training_log` rows. Timings are left out, so that equal runs give equal artifacts."""
    rows = []
    losses = [entry["loss"] for entry in state.log_history if "loss" in entry]
    for entry in state.log_history:
        if "train_loss" in entry and losses:  # Trainer's own covers only the steps since a resume
            entry = entry | {"train_loss": fmean(losses)}
        round_number = int(entry.get("round", round_number))  # on-policy SFT logs its own
        rows += [
            {"step": entry["step"], "metric": metric, "value": value, "round": round_number}
            for metric, value in sorted(entry.items())  # as a checkpoint stores them
            if metric not in ("step", "round") and not metric.endswith(_TIMINGS)
        ]
    return rows


class ProgressBar(TrainerCallback):  # type: ignore[misc]
    _bar: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar = progress.bar("train", state.max_steps, "step", state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" in logs:
            self._bar.set_postfix(loss=logs["loss"], refresh=False)
        if "eval_loss" in logs:
            progress.say(
                f"train: validation loss {logs['eval_loss']:.4f} at step {state.global_step}"
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
