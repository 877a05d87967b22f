"""Detects when a preference method makes the chosen replies unlikely too.

Such a loss only compares them with the rejected ones, so it can fall while the model
unlearns both. docs/methods.md has the rule, and the runs that its limits come from.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from transformers import TrainerCallback

from driftline.core import progress
from driftline.core.errors import DivergedError

_FEWEST = 4
"""So many replies must have collapsed, and be at least half of those that are judged."""


class ChosenReply(NamedTuple):
    """A chosen reply's log-probabilities, summed over its turns with equal weights."""

    policy: float
    reference: float
    tokens: float

    @property
    def has_collapsed(self) -> bool:
        fall = self.reference - self.policy
        # Where the reference was nearly certain, as of a tool call's form, less is already ruin.
        limit_per_token = 0.2 if self.policy < 3 * self.reference else 0.5
        return fall > max(5.0, limit_per_token * self.tokens)


@dataclass
class CollapseWatch(TrainerCallback):  # type: ignore[misc]
    """Warns once, or stops the run. Every rank is shown all replies, and so decides the same."""

    remedy: str
    stops: bool
    is_silent: bool

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if warning := collapse_warning(state):  # from before the checkpoint
            self._warn(warning)

    def after_step(self, state: Any, replies: Sequence[ChosenReply]) -> None:
        """Judges the step alone, and if it is small, also together with those before it."""
        steps = _memory(state).setdefault("steps", [])
        steps.append(list(replies))
        while sum(map(len, steps[1:])) >= 2 * _FEWEST:
            del steps[0]
        recent: list[ChosenReply] = []
        for step in reversed(steps):
            recent += map(ChosenReply._make, step)  # a checkpoint holds them as lists
            self._judge(state, recent, f"in step {state.global_step + 1}")

    def after_validation(self, state: Any, replies: Sequence[ChosenReply]) -> None:
        """A step is measured before its update, so only validation sees the last step's effect."""
        self._judge(state, replies, f"on the validation rows after step {state.global_step}")

    def _judge(self, state: Any, replies: Sequence[ChosenReply], when: str) -> None:
        collapsed = [reply for reply in replies if reply.has_collapsed]
        if collapse_warning(state) or len(collapsed) < max(_FEWEST, len(replies) / 2):
            return
        policy, reference, tokens = map(fmean, zip(*collapsed, strict=True))
        finding = (
            f"The likelihood of the chosen replies has collapsed {when} of {state.max_steps}: for "
            f"{len(collapsed)} of {len(replies)}, the log-probability fell on average from "
            f"{reference:.1f} under the reference to {policy:.1f}, over {tokens:.0f} tokens. The "
            "model is unlearning the replies that it should prefer, even if the loss falls. "
            + self.remedy
        )
        if self.stops:
            raise DivergedError(
                f"{finding} No model is saved, since train.stop_on_collapse is set."
            )
        _memory(state)["warning"] = f"{finding} train.stop_on_collapse=true stops such a run."
        self._warn(_memory(state)["warning"])

    def _warn(self, warning: str) -> None:
        if not self.is_silent:
            progress.warn(warning)


def collapse_warning(state: Any) -> str | None:
    """The warning that the run with this `TrainerState` has had, if any."""
    return _memory(state).get("warning")


def _memory(state: Any) -> dict[str, Any]:
    """Part of the trainer's state, so that it goes into checkpoints and a resumed run has it."""
    memory: dict[str, Any] = state.stateful_callbacks.setdefault("chosen_replies", {})
    return memory
