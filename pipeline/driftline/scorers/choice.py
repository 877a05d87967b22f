"""The `choice` verifier: the one letter that a reply picks."""

import re
from string import ascii_uppercase
from typing import Any, Literal

from driftline.records import Task, Verdict, without_reasoning
from driftline.scorers.base import NO_ANSWER, NO_GOLD, Verifier, column, problem_in
from driftline.scorers.exact import words
from driftline.scorers.marks import marked_text
from driftline.sources.templates import as_text, unpacked

_LEAD = r"[\s*$(\[]*(?:(?i:option|choice)\s+)?[(*]*"
_ALONE = re.compile(rf"{_LEAD}([A-Za-z])[\s*$)\].:!]*")
# Before a word, "A" and "I" are English, so a letter needs a mark or a verb after it.
_OPENING = re.compile(
    rf"{_LEAD}([A-Z](?=[*$)\]:,\n]|\.(?!\w)| [-(]| (?:is|because|since|as)\b)|[a-z](?=\)))"
)
_IN_PROSE = re.compile(
    r"\(([A-Z])\)|\b(?i:option|choice|choose|pick|is|it's) \**([A-Z])\b(?! [a-z]{3}|')"
)
_HEDGE = re.compile(rf"{_LEAD}([A-Z])[*)]*(?:,? (?:or|and|&) |[,/] ?)[(*]*(?!\1|I )[A-Z]\b(?!')")
_DENIAL = re.compile(r"(?:\bnot|n't|\bor) (?:option |choice )?$|\bor \($")
_MOST_READ = 2000


class Choice(Verifier):
    options: str | None = None
    numbered_from: Literal[0, 1] | None = None

    def verify(self, task: Task, reply: str) -> Verdict:
        options = self._options(task)
        letter = _picked(without_reasoning(reply).strip(), options)
        if letter is None or (options and ascii_uppercase.index(letter) >= len(options)):
            return NO_ANSWER
        return Verdict(float(letter == self._gold(task)), answer=letter)

    def gold_problem(self, task: Task) -> str | None:
        return problem_in(lambda: self._gold(task))

    def columns_read(self, task: Task) -> Any:
        return column(task, "options", self.options, "options", "choices")

    def _options(self, task: Task) -> list[str]:
        given = unpacked(self.columns_read(task))
        if isinstance(given, dict):
            given = given.get("text", list(given.values()))
        return list(map(as_text, given))[:26] if isinstance(given, list) else []

    def _gold(self, task: Task) -> str:
        gold, options = task.answer, self._options(task)
        if not gold:
            raise ValueError(NO_GOLD)
        if gold.isdecimal() and self.numbered_from is not None:
            place = int(gold) - self.numbered_from
        elif gold.isdecimal() and int(gold) <= (len(options) or 26):
            raise ValueError(
                "a number could count from 0 or from 1. Set the scorer's numbered_from"
            )
        elif letter := _letter(gold, options):
            place = ascii_uppercase.index(letter)
        else:
            raise ValueError("it is neither a letter nor the text of one of the options")
        if not 0 <= place < (len(options) or 26):
            raise ValueError("there is no such option")
        return ascii_uppercase[place]


def _picked(reply: str, options: list[str]) -> str | None:
    marked = marked_text(reply)
    text = (marked or reply)[:_MOST_READ]
    if _HEDGE.match(text):
        return None
    # A reply that goes through the options starts several lines with a letter.
    is_list = sum(bool(_OPENING.match(line)) for line in text.splitlines()) > 1
    if not is_list and (letter := _letter(text, options)):
        return letter
    closing = (marked or reply)[-_MOST_READ:].splitlines()[-1:]
    named = [found for line in closing for found in _IN_PROSE.finditer(line)]
    letters = {found[1] or found[2] for found in named}
    if len(letters) != 1 or any(_is_doubted(found) for found in named):
        return None
    return str(letters.pop())


def _is_doubted(found: re.Match[str]) -> bool:
    before, after = found.string[: found.start()], found.string[found.end() :]
    return bool(_DENIAL.search(before)) or after.startswith(
        (" or ", " is wrong", " is not", " is inc")
    )


def _letter(text: str, options: list[str]) -> str | None:
    if alone := _ALONE.fullmatch(text):
        return alone[1].upper()
    spelled = [
        ascii_uppercase[i] for i, option in enumerate(options) if words(option) == words(text)
    ]
    if len(spelled) == 1:
        return spelled[0]
    opening = _OPENING.match(text)
    return opening[1].upper() if opening and not _is_doubted(opening) else None
