"""Noticing when a preference method makes the chosen replies unlikely too.

Its loss sees only how they fare against the rejected ones, so it can fall while the model
unlearns both. docs/methods.md has the rule, and the runs that its limits come from.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from transformers import TrainerCallback

from driftline.core import progress
from driftline.core.errors import DivergedError
from driftline.training.logprobs import Turns

_FEWEST = 4
"""So many replies must have collapsed, and be at least half of those that are judged."""

_REMEDIES = {
    "mdpo": (
        "Add an SFT term on the chosen replies with train.nll_coef (try 1), lower "
        "train.learning_rate, or raise train.beta."
    ),
    "dmpo": (
        "Lower train.learning_rate or train.epochs, or raise train.beta. The method mdpo can also "
        "add an SFT term on the chosen replies, with train.nll_coef."
    ),
    "mkto": "Lower train.learning_rate, or raise train.desirable_weight or train.beta.",
    "refuel": "Lower train.learning_rate or train.eta.",
}


class ChosenReply(NamedTuple):
    """Its log-probabilities, summed over its turns without the weights that DMPO gives them."""

    policy: float
    reference: float
    tokens: float

    @property
    def has_collapsed(self) -> bool:
        fall = self.reference - self.policy
        # Where the reference was nearly certain, as of a tool call's form, less is already ruin.
        limit_per_token = 0.2 if self.policy < 3 * self.reference else 0.5
        return fall > max(5.0, limit_per_token * self.tokens)


def chosen_replies(turns: Turns, is_chosen: Sequence[bool]) -> list[ChosenReply]:
    sums = (values.sum(dim=1).tolist() for values in (turns.policy, turns.reference, turns.tokens))
    return [ChosenReply(*row) for keep, *row in zip(is_chosen, *sums, strict=True) if keep]


@dataclass
class CollapseWatch(TrainerCallback):  # type: ignore[misc]
    """Warns once, or stops the run. Every rank is shown all replies, and so decides the same."""

    method: str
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
        """A step measures before it updates, so only this can see what the last one did."""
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
            + _REMEDIES[self.method]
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
