"""The records that the stages exchange: tasks, turns, trajectories and verdicts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

Split = Literal["train", "validation", "holdout"]
StopReason = Literal["stop", "max_tokens", "max_total_tokens", "context_limit"]
Status = Literal["ok", "no_answer", "truncated", "timeout", "error"]


class Message(TypedDict):
    role: str
    content: str


@dataclass(frozen=True)
class Task:
    """One problem. `answer` is the gold answer, which the policy never sees."""

    task_id: str
    split: Split
    prompt: str
    answer: str
    system: str | None = None


@dataclass(frozen=True)
class Verdict:
    """A verifier's view of one reply. `value` is None when the verifier itself failed."""

    value: float | None
    status: Status = "ok"
    answer: str | None = None
    """The answer that was read from the reply."""
    detail: str | None = None

    @property
    def correct(self) -> bool:
        return self.value is not None and self.value >= 1


@dataclass(frozen=True)
class Turn:
    """One reply of the policy, with the exact context that it was sampled in.

    The context is the first `context_kept` ids of the previous turn's context and reply,
    followed by `context_added`, so storage grows linearly with the dialogue.
    """

    turn: int
    text: str
    token_ids: list[int]
    logprobs: list[float]
    stop_reason: StopReason
    context_kept: int
    context_added: list[int]
    seed: int

    @property
    def cut_off(self) -> bool:
        return self.stop_reason != "stop"


@dataclass(frozen=True)
class Trajectory:
    trajectory_id: str
    task_id: str
    messages: list[Message]
    turns: list[Turn]
    end_reason: str


@dataclass(frozen=True)
class TokenSequence:
    """Token ids, and for each the turn in which the policy sampled it (0 if it did not)."""

    ids: list[int]
    turn: list[int]


def replay(turns: Sequence[Turn]) -> TokenSequence:
    """The last turn's context and reply, id for id as the sampler saw and wrote them."""
    ids: list[int] = []
    origin: list[int] = []
    for turn in turns:
        del ids[turn.context_kept :], origin[turn.context_kept :]
        ids += turn.context_added + turn.token_ids
        origin += [0] * len(turn.context_added) + [turn.turn] * len(turn.token_ids)
    return TokenSequence(ids, origin)


def shared_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """How many leading ids two sequences have in common."""
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
