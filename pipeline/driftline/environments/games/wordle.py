"""The `wordle` environment, after LMRL-Gym: find a five-letter word from marks on each guess."""

import re
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any
from unicodedata import normalize

from pydantic import Field, ValidationInfo, field_validator

from driftline.core.errors import BadInputError
from driftline.core.hashing import digest
from driftline.core.records import Task, Turn
from driftline.core.spec import locate_file
from driftline.environments import Response
from driftline.environments.games import Game, secret_of, secrets_in
from driftline.environments.instances import Instance, observed
from driftline.scorers.marks import marked_or_whole
from driftline.sources.text import read_text

_WORD = re.compile(r"[^\W\d_]{5}")
_ENTRY = re.compile(r"""[^\s,;|"'\[\]]+""")
_MAX_LIST_CHARACTERS = 2**24
_FORMAT = "Reply with one five-letter word and nothing else."
_RULES = (
    "Find my five-letter word in {} guesses. I mark each letter of a guess: `right` if it is in "
    "the right place, `elsewhere` if my word has it in another place, and else `absent`."
)


class Wordle(Game):
    words: str | None = None
    max_turns: int = Field(default=6, ge=1)

    @field_validator("words")
    @classmethod
    def _locate(cls, written: str | None, info: ValidationInfo) -> str | None:
        return written and str(locate_file(written, info))

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"words": digest(self._words)}

    def open(self, task: Task, seed: int) -> Instance:
        return _Round(secret_of(task, seed, self._words).lower(), self.max_turns)

    def gold_problem(self, task: Task) -> str | None:
        if task.answer:
            return None if _WORD.fullmatch(task.answer) else "it is not a five-letter word"
        if not secrets_in(task.split, self._words):
            raise BadInputError(f"None of the words falls in the {task.split} split. Add more.")
        return None

    @cached_property
    def _words(self) -> tuple[str, ...]:
        file, text = Path(self.words or Path(__file__).with_name("words.txt")), ""
        for chunk in read_text(file):
            if len(text := text + chunk) > _MAX_LIST_CHARACTERS:
                raise BadInputError(f"{file} is over 16 MB, and so is no list of words.")
        found = set[str]()
        for number, line in enumerate(normalize("NFC", text).lower().splitlines(), start=1):
            entries = _ENTRY.findall(line)
            if not found and entries in (["word"], ["words"]):  # a spreadsheet's header
                continue
            for entry in entries:
                if not _WORD.fullmatch(entry):
                    raise BadInputError(
                        f"{file}, line {number}: {entry[:40]!r} is not a five-letter word. The "
                        "file must hold nothing but such words."
                    )
            found.update(entries)
        return tuple(sorted(found))


class _Round(Instance):
    can_be_copied = True

    def __init__(self, word: str, guesses: int) -> None:
        self._word, self._tried = word, set[str]()
        self.observation, self.state_key = f"{_RULES.format(guesses)} {_FORMAT}", "tried:"

    def step(self, turn: Turn) -> Response:
        guess = marked_or_whole(turn.reply).strip(" \n\t.!*`\"'").lower()
        if turn.cut_off or not _WORD.fullmatch(guess):
            return observed(f"That is not a five-letter word. {_FORMAT}", 0.0)
        if guess == self._word:
            return Response(end_reason="solved", reward=1.0)
        self._tried.add(guess)
        self.state_key = f"tried:{','.join(sorted(self._tried))}"
        marked = zip(guess, marks(guess, self._word), strict=True)
        return observed(", ".join(f"{letter} {mark}" for letter, mark in marked), 0.0)


def marks(guess: str, word: str) -> list[str]:
    """A letter is marked only as often as the word has it, and right places count first."""
    pairs = list(zip(guess, word, strict=True))
    unmatched = Counter(wanted for given, wanted in pairs if given != wanted)
    found = []
    for given, wanted in pairs:
        unmatched[given] -= given != wanted
        found.append(
            "right" if given == wanted else "elsewhere" if unmatched[given] >= 0 else "absent"
        )
    return found
