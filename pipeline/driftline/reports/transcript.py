"""One trajectory as the trainer sees it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from rich.text import Text

from driftline.models.chat import Chat
from driftline.records import Trajectory, replay, token_sequences

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_OPEN, _CLOSE = "⟦", "⟧"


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
    """Its part in training, unless that is simply to be trained on."""

    def __str__(self) -> str:
        return self.__rich__().plain

    def __rich__(self) -> Text:
        text = Text()
        text.append(f"{_printable(self.trajectory_id)}, ended: {self.end_reason}\n", "bold")
        text.append(f"Tokens between {_OPEN} and {_CLOSE} carry the loss.\n\n", "dim")
        for span in self.spans:
            if span.trained:
                text.append(f"{_OPEN}{_printable(span.text)}{_CLOSE}", "black on green")
            else:
                text.append(_printable(span.text), "cyan" if span.turn else "")
        text.append("\n\n")
        for score in self.scores:
            part = f"turn {score['turn']}" if score["turn"] else "whole"
            value = "null" if score["value"] is None else f"{score['value']:g}"
            answer = "" if score["answer"] is None else f", answer {score['answer']!r}"
            text.append(f"score {score['scorer']}, {part}: {value} ({score['status']}{answer})\n")
        if self.weight is not None:
            text.append(f"return {self.total_return:.4g}, weight {self.weight:.4g}\n", "bold")
        text.append(_printable(self.note or ""))
        text.rstrip()
        return text


def spans_of(trajectory: Trajectory, chat: Chat, *, last_turn_only: bool) -> list[Span]:
    turns = trajectory.turns
    spans = []
    for place, sequence in enumerate([replay(turns)] if last_turn_only else token_sequences(turns)):
        if place:
            spans.append(
                Span(
                    "\n\n[The template rewrites the history, so a new row begins.]\n\n",
                    [],
                    0,
                    False,
                )
            )
        for turn, pairs in groupby(zip(sequence.turn, sequence.ids, strict=True), lambda p: p[0]):
            ids = [token for _, token in pairs]
            trained = turn == len(turns) if last_turn_only else turn > 0
            spans.append(Span(chat.decode(ids), ids, turn, trained))
    return spans


def _printable(text: str) -> str:
    """Spells out control characters, so that a model's text cannot drive the terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)
