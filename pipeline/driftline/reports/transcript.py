"""One trajectory as the trainer sees it, with the tokens that carry the loss marked."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from rich.text import Text

from driftline.core.records import Trajectory, replay, token_sequences
from driftline.core.tables import printable
from driftline.models.chat import Chat

_OPEN, _CLOSE = "⟦", "⟧"
_NEW_ROW = "\n\n[The template rewrites the history, so a new row begins.]\n\n"


@dataclass(frozen=True)
class Span:
    """A run of tokens from one turn of the policy, or from its context (turn 0)."""

    text: str
    token_ids: list[int]
    turn: int
    trained: bool


@dataclass(frozen=True)
class Transcript:
    trajectory_id: str
    end_reason: str
    spans: list[Span]
    scores: Sequence[Mapping[str, Any]]
    total_return: float | None
    weight: float | None
    note: str | None
    """How training uses the trajectory, if there is more to say than that it is trained on."""
    is_trained: bool = True
    """If False, the spans show which tokens would have carried the loss."""

    def score_lines(self) -> Iterator[str]:
        for score in self.scores:
            part = f"turn {score['turn']}" if score["turn"] is not None else "whole"
            value = "null" if score["value"] is None else f"{score['value']:g}"
            answer = "" if score["answer"] is None else f", answer {score['answer']!r}"
            yield f"score {score['scorer']}, {part}: {value} ({score['status']}{answer})"

    def __str__(self) -> str:
        return self.__rich__().plain

    def __rich__(self) -> Text:
        text = Text()
        text.append(f"{printable(self.trajectory_id)}, ended: {self.end_reason}\n", "bold")
        text.append(f"Tokens between {_OPEN} and {_CLOSE} carry the loss.\n\n", "dim")
        for span in self.spans:
            if span.trained:
                text.append(f"{_OPEN}{printable(span.text)}{_CLOSE}", "black on green")
            else:
                text.append(printable(span.text), "cyan" if span.turn else "")
        text.append("\n\n")
        for line in self.score_lines():
            text.append(f"{line}\n")
        if self.weight is not None:
            text.append(f"return {self.total_return:.4g}, weight {self.weight:.4g}\n", "bold")
        text.append(printable(self.note or ""))
        text.rstrip()
        return text


def spans_of(trajectory: Trajectory, chat: Chat, trained: Collection[int]) -> list[Span]:
    """Splits a trajectory's tokens into spans. `trained` holds the turns that carry the loss."""
    turns = trajectory.turns
    last_turn_only = set(trained) == {len(turns)}
    spans = []
    for place, sequence in enumerate([replay(turns)] if last_turn_only else token_sequences(turns)):
        if place:
            spans.append(Span(_NEW_ROW, [], 0, False))
        for turn, pairs in groupby(zip(sequence.turn, sequence.ids, strict=True), lambda p: p[0]):
            ids = [token for _, token in pairs]
            spans.append(Span(chat.decode(ids), ids, turn, turn in trained))
    return spans
