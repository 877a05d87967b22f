"""What passes between a judge and the model that it asks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from driftline.core.records import Message, Status, Verdict

Odds = dict[str, float]
"""Log-probabilities of the digits that could have stood in a token's place."""


@dataclass(frozen=True)
class Question:
    messages: Sequence[Message]
    lead: str = ""
    """How the reply must start. Where we run the model, it is written for it."""
    wants_odds: bool = False


@dataclass(frozen=True)
class Reply:
    text: str
    is_cut_off: bool = False
    digits: list[tuple[str, Odds]] = field(default_factory=list)
    """Each token that holds a digit, in order, if the engine gave log-probabilities."""


class NoVerdictError(Exception):
    """One call gave nothing usable. The others go on."""

    def __init__(self, cause: str, status: Status = "error") -> None:
        super().__init__(cause)
        self.verdict = Verdict(None, status, detail=cause)


class Respondent(Protocol):
    """A model that is ready to be asked. It adds the tokens that it uses to the stage's counts."""

    async def answer(self, question: Question, seed: int) -> Reply: ...

    async def close(self) -> None: ...


def digit_tokens(
    tokens: Iterable[tuple[str, Sequence[tuple[str, float]]]],
) -> list[tuple[str, Odds]]:
    """From each token's text and its alternatives. Only these are worth keeping in the cache."""
    return [
        (text, {other: float(odds) for other, odds in others if other.strip().isdecimal()})
        for text, others in tokens
        if any(map(str.isdecimal, text))
    ]
