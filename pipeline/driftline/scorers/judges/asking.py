"""The requests and replies that pass between a judge and its model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from driftline.core.records import Message, Status, Verdict

TOP_LOGPROBS = 20
"""How many alternatives are asked for at each token: the most that OpenAI's API gives."""

Logprobs = dict[str, float]
"""Log-probabilities of the digits that could have stood in a token's place."""


@dataclass(frozen=True)
class Question:
    messages: Sequence[Message]
    lead: str = ""
    """The text that the reply must start with. Our own samplers prefill it."""
    wants_odds: bool = False
    """Whether to ask for top log-probabilities. Field names are part of the reply cache's key."""


@dataclass(frozen=True)
class Reply:
    text: str
    is_cut_off: bool = False
    digits: list[tuple[str, Logprobs]] = field(default_factory=list)
    """Each token that holds a digit, and its alternatives, if the engine gave log-probabilities."""


class NoVerdictError(Exception):
    """A call to the judge's model gave no usable verdict. Other calls are not affected."""

    def __init__(self, cause: str, status: Status = "error") -> None:
        super().__init__(cause)
        self.verdict = Verdict(None, status, detail=cause)


class ChatClient(Protocol):
    """A started chat model, local or remote. It adds its token usage to the stage's counts."""

    async def answer(self, question: Question, seed: int) -> Reply: ...

    async def close(self) -> None: ...


def digit_tokens(
    tokens: Iterable[tuple[str, Sequence[tuple[str, float]]]],
) -> list[tuple[str, Logprobs]]:
    """Keeps the tokens that hold a digit, and their digit alternatives: all that a score needs."""
    return [
        (text, {other: float(logprob) for other, logprob in others if other.strip().isdecimal()})
        for text, others in tokens
        if any(map(str.isdecimal, text))
    ]
