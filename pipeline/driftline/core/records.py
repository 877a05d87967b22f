"""The records that the stages exchange: tasks, turns, trajectories and verdicts."""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, count
from typing import Any, Final, Literal, NamedTuple, TypedDict, get_args

Split = Literal["train", "validation", "holdout"]
StopReason = Literal["stop", "max_tokens", "max_total_tokens", "context_limit"]
Status = Literal["ok", "no_answer", "truncated", "timeout", "error"]
ToolStatus = Literal["ok", "error", "timeout", "not_run", "logged"]

SPLITS: Final[tuple[Split, ...]] = get_args(Split)
DEMONSTRATION: Final = "demonstration"
IMPORTED: Final = "imported"
"""The `end_reason` values of trajectories that were supplied instead of sampled."""
ENVIRONMENT_FAILED: Final = "environment_failed"
"""The `end_reason` of a trajectory whose instance raised, hung, flooded its output or died."""
LIMITS: Final = ("max_turns", "max_total_tokens", "context_limit", "horizon")
"""The `end_reason` values of trajectories that we stopped, and the environment did not."""
NEW_CONTEXTS: Final = "new_contexts"
"""The event of a turn after which the policy read something other than the dialogue so far."""
OVERRIDDEN: Final = "agent_settings_overridden"
"""The event of a turn whose request asked for sampling settings, which the recipe's replaced."""
REDACTED: Final = "redacted"
"""The event of the first turn that the filter changed, in its reply or in its context."""
DERIVED_AS: Final = "driftline_derived_as"
"""The column that marks a task as made from an earlier round's replies."""


class Message(TypedDict):
    role: str
    content: str


ToolSchema = dict[str, Any]
"""A function's description, in the form of OpenAI's API, which chat templates also take."""


THINK, THINK_END = "<think>", "</think>"
THOUGHT_TAGS = re.compile(r"<(?=/?think>)")
CALL_TAGS = re.compile(r"<(?=/?tool_call[ >])|\[(?=TOOL_CALLS\])")
COMMON_TAGS = re.compile(f"{THOUGHT_TAGS.pattern}|{CALL_TAGS.pattern}")
"""Matches the first character of each reasoning or tool-call tag in `Turn.reply`."""
_ESCAPE = re.compile("(?<=[<[])\u2060(?=/?think>|/?tool_call[ >]|TOOL_CALLS])")


def with_tags_escaped(text: str, tags: re.Pattern[str] = COMMON_TAGS) -> str:
    """Escapes tags that the text only mentions, by putting an invisible word joiner into each."""
    return tags.sub("\\g<0>\u2060", text)


def without_escapes(text: str) -> str:
    return _ESCAPE.sub("", text)


def split_reasoning(reply: str) -> tuple[str, str, str]:
    """Splits a reply into its reasoning (with tags), visible text, and any unclosed reasoning."""
    thought, closing, rest = reply.rpartition(THINK_END)
    visible, opening, unclosed = rest.partition(THINK)
    return thought + closing, visible, opening + unclosed


def without_reasoning(reply: str) -> str:
    return without_escapes(split_reasoning(reply)[1])


def without_thought_tags(text: str) -> str:
    return text.replace(THINK, "").replace(THINK_END, "")


def end_of_stop_text(text: str, stop_texts: Iterable[str]) -> int | None:
    """Where the first of the stop texts to be complete ends, or None if the text holds none."""
    return min((text.find(stop) + len(stop) for stop in stop_texts if stop in text), default=None)


def reply_indices(messages: Sequence[Mapping[str, Any]]) -> list[int]:
    return [i for i, message in enumerate(messages) if message["role"] == "assistant"]


def last_replies(messages: Sequence[Mapping[str, Any]], turns: int) -> list[int]:
    """The index of each sampled turn's message. An environment's examples come before them."""
    return reply_indices(messages)[-turns:] if turns else []


def by_split(counts: Mapping[Any, int]) -> dict[str, int]:
    return {split: counts[split] for split in SPLITS}


def source_of(name: str) -> str:
    """The source of a task or a trajectory in a mix, whose ids start with its name and a colon."""
    return name.partition(":")[0]


def with_preface(messages: Sequence[Message], text: str) -> list[Message]:
    """Puts text at the start of the first user message, which every template renders."""
    result = list(messages)
    if text:
        first = next(i for i, message in enumerate(result) if message["role"] == "user")
        result[first] = Message(role="user", content=f"{text}\n\n{result[first]['content']}")
    return result


@dataclass(frozen=True)
class Task:
    """One problem. `answer` is the gold answer, which the policy never sees."""

    task_id: str
    split: Split
    prompt: str
    answer: str
    system: str | None = None
    columns: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """The source row that the task was read from."""
    identity: str | None = field(default=None, compare=False)
    """A digest of the whole task, where its prompt does not tell it from other tasks."""

    @property
    def opening(self) -> list[Message]:
        system = [Message(role="system", content=self.system)] if self.system else []
        return [*system, Message(role="user", content=self.prompt)]

    @property
    def derived_as(self) -> Literal["revise", "verify"] | None:
        return self.columns.get(DERIVED_AS)


@dataclass(frozen=True)
class Verdict:
    """A scorer's result for one reply. `value` is None when the scorer itself failed."""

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
    tool_status: ToolStatus | None = None
    """The outcome of the turn's tool calls. A turn with calls is not scored as an answer."""
    translation: str | None = None
    """`text` in the common form of `reply`, if that differs. It is stored as the turn's message."""

    @classmethod
    def unsampled(cls, text: str = "", turn: int = 1, stop_reason: StopReason = "stop") -> "Turn":
        """A reply that has no token ids yet."""
        return cls(turn, text, stop_reason=stop_reason, seed=0, **without_ids())

    @property
    def reply(self) -> str:
        """The text in the common form: `<think>…</think>`, the answer, and `<tool_call>` blocks."""
        return self.text if self.translation is None else self.translation

    def stored_as(self, message: Message) -> "Turn":
        """Sets `translation` from the stored message, unless they differ only by a `<think>`."""
        content = message["content"]
        prefix = content.removesuffix(self.text).strip()
        is_same = content.endswith(self.text) and prefix in ("", THINK)
        return self if is_same else replace(self, translation=content)

    @property
    def cut_off(self) -> bool:
        return self.stop_reason != "stop"

    @property
    def length_with_context(self) -> int:
        return self.context_kept + len(self.context_added) + len(self.token_ids)

    @property
    def uncertainty(self) -> float:
        """The mean negative log-probability of the turn's tokens, or 0 if they have none."""
        return -sum(self.logprobs) / max(1, len(self.logprobs))


def without_ids() -> dict[str, Any]:
    """The fields of a turn that only tokenising it can fill, empty."""
    return {"token_ids": [], "logprobs": [], "context_kept": 0, "context_added": []}


def tokens_in(turns: Iterable[Turn]) -> int:
    """How many tokens the replies have, without their contexts."""
    return sum(len(turn.token_ids) for turn in turns)


@dataclass(frozen=True)
class Branch:
    """Where a trajectory forks: the turns before `turn` are copies of its parent's."""

    parent_id: str | None = None
    turn: int = 1


@dataclass(frozen=True)
class Event:
    """A countable occurrence at a turn, such as a hint that gave the answer away."""

    turn: int
    event: str
    count: int


@dataclass(frozen=True)
class Step:
    """What an environment said of a turn, besides its feedback."""

    turn: int
    reward: float | None = None
    state_key: str | None = None
    """Names the state that the turn was taken in."""
    failure: str | None = None


@dataclass(frozen=True)
class Trajectory:
    trajectory_id: str
    task_id: str
    messages: list[Message]
    turns: list[Turn]
    end_reason: str
    branch: Branch | None = None
    """None for an independent sample, which no branching strategy has steered."""
    events: tuple[Event, ...] = ()
    steps: tuple[Step, ...] = ()

    @property
    def failure(self) -> str | None:
        """Why the environment failed, if it did."""
        return self.steps[-1].failure if self.steps else None

    @property
    def places(self) -> list[int]:
        """The index in `messages` of each turn. For an imported dialogue, only its log can tell."""
        return last_replies(self.messages, len(self.turns))

    @property
    def own_turns(self) -> list[Turn]:
        return self.turns[self.branch.turn - 1 :] if self.branch else self.turns


@dataclass(frozen=True)
class TokenSequence:
    """Token ids, and for each the turn in which the policy sampled it (0 if it did not)."""

    ids: list[int]
    turn: list[int]


class Piece(NamedTuple):
    """Identifies a trajectory or one turn. A partner's replies replace its own (for KTO)."""

    trajectory_id: str
    turn: int | None = None
    partner_id: str | None = None
    partner_turn: int | None = None


def replay(turns: Sequence[Turn]) -> TokenSequence:
    """The last turn's context and reply, id for id as the sampler saw and wrote them."""
    ids: list[int] = []
    origin: list[int] = []
    for turn in turns:
        del ids[turn.context_kept :], origin[turn.context_kept :]
        ids += turn.context_added + turn.token_ids
        origin += [0] * len(turn.context_added) + [turn.turn] * len(turn.token_ids)
    return TokenSequence(ids, origin)


def turn_alone(turns: Sequence[Turn], number: int | None) -> list[Turn]:
    """Turn `number` as a one-turn dialogue whose prompt is its history. None keeps all turns."""
    if number is None:
        return list(turns)
    turn, ids = turns[number - 1], replay(turns[:number]).ids
    history = ids[: len(ids) - len(turn.token_ids)]
    return [replace(turn, turn=1, context_kept=0, context_added=history)]


def token_sequences(turns: Sequence[Turn]) -> list[TokenSequence]:
    """Packs turns into sequences, so that each is marked once, in the context it was sampled in.

    Turns share a sequence only where one's context and reply really begin the next one's context.
    """
    sequences = [TokenSequence([], [])]
    for turn in turns:
        if turn.context_kept < len(sequences[-1].ids):
            kept = sequences[-1].ids[: turn.context_kept]
            sequences.append(TokenSequence(kept, [0] * len(kept)))
        sequences[-1].ids.extend(turn.context_added + turn.token_ids)
        sequences[-1].turn.extend([0] * len(turn.context_added) + [turn.turn] * len(turn.token_ids))
    return sequences


def mismatched_sequences(own: Sequence[Turn], partner: Sequence[Turn]) -> list[TokenSequence]:
    """KTO's mismatched sequences: the prompt of `own`, then the partner's whole continuation."""
    prompt, other_prompt = own[0].context_added, partner[0].context_added
    sequences = []
    for sequence in token_sequences(partner):
        # Where the template rewrote the end of the partner's prompt, it would have rewritten ours.
        shared = shared_prefix(other_prompt, sequence.ids)
        start = prompt[: max(1, len(prompt) - (len(other_prompt) - shared))]
        marks = [0] * len(start) + sequence.turn[shared:]
        sequences.append(TokenSequence(start + sequence.ids[shared:], marks))
    return sequences


def shared_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """How many leading items two sequences have in common."""
    differing = compress(count(), map(operator.ne, first, second))
    return next(differing, min(len(first), len(second)))
