"""The `choice` verifier, for multiple-choice questions: it reads which letter a reply picks."""

import re
from string import ascii_uppercase
from typing import Any, ClassVar, Literal

from driftline.core.records import Task, Verdict, without_reasoning
from driftline.scorers.base import NO_ANSWER, NO_GOLD, Verifier
from driftline.scorers.columns import column
from driftline.scorers.marks import marked_text
from driftline.scorers.words import mentions, words
from driftline.sources.templates import as_text, parse_cell

_OPEN, _CLOSE = r"""(?:[\s*$(\["'`]|\\\()*+""", r"""(?:[*$)\]"'`}]|\\\))*+"""
_LEAD = rf"{_OPEN}(?:(?i:option|choice)\s+{_OPEN})?"
_ALONE = re.compile(rf"{_LEAD}([A-Za-z]){_CLOSE}[\s.:!*]*")
# Before a word, "A" and "I" are English, so a letter needs a mark or a verb after it.
_OPENING = re.compile(
    rf"{_LEAD}([A-Z](?=[*$)\]:,\n`\"]|\\\)|\.(?!\w)| [-(]| (?:is|because|since|as)\b)"
    r"|[a-z](?=\))|[a-h](?=\*{0,2}[.:]\*{0,2} (?!.{0,40}\b[a-z]: ))"
    r"|[b-hj-z](?= [-(]| (?:because|since)\b))"
)
_LETTER = rf"{_LEAD}\b([A-Z])\b(?!'[a-z]|(?<=[AI]) (?!because|since)[a-z]{{3}}){_CLOSE}"
_CONCLUSIONS = [
    re.compile(pattern)
    for pattern in (
        rf"(?i:\b(?:answer|option|choice) is:?){_LETTER}",
        rf"(?i:\b(?:choose|pick|select|must be|it's|it is|so)){_LETTER}",
        rf"{_LETTER} is (?:the )?(?:correct|right|best)",
        rf"(?i:\b(?:(?:answer|option|choice) is:?|choose|pick)){_LEAD}\b([a-j])(?=[)\]*.!]|\Z)",
    )
]
_HEDGE = re.compile(
    rf"{_CLOSE}(?:[,.]? (?:or|and|&) |[,/] ?){_LEAD}(?:(?!I )[A-Z]|[b-h]|a(?! \w))\b(?!'|\.\w)"
)
_DOUBT = re.compile(rf"{_CLOSE} is (?:wrong|not|incorrect|tempting)")
_MAX_CHARS = 2000


class Choice(Verifier):
    verdicts_version: ClassVar[int] = 2

    options: str | None = None
    numbered_from: Literal[0, 1] | None = None

    def verify(self, task: Task, reply: str) -> Verdict:
        options = self._options(task)
        letter = picked(without_reasoning(reply).strip(), options)
        if letter is None or (options and ascii_uppercase.index(letter) >= len(options)):
            return NO_ANSWER
        return Verdict(float(letter == self._read_gold(task)), answer=letter)

    def reveals(self, task: Task, text: str) -> bool:
        letter = self._read_gold(task)
        spelled = self._options(task)[ascii_uppercase.index(letter) :][:1]
        return any(mentions(text, form) for form in (letter, *spelled))

    def gold_reading(self, task: Task) -> str:
        return self._read_gold(task)

    def columns_read(self, task: Task) -> Any:
        return column(task, "options", self.options, "options", "choices")

    def _options(self, task: Task) -> list[str]:
        given = parse_cell(self.columns_read(task))
        if isinstance(given, dict):
            given = given.get("text", list(given.values()))
        return list(map(as_text, given))[:26] if isinstance(given, list) else []

    def _read_gold(self, task: Task) -> str:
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


def picked(reply: str, options: list[str]) -> str | None:
    """The letter picked in a marked answer, the last line, the last conclusion or the opening."""
    if (marked := marked_text(reply)) and (letter := _letter(marked[:_MAX_CHARS], options)):
        return letter
    ending = re.sub(r"\s{2,}", lambda gap: "\n" if "\n" in gap[0] else " ", reply[-_MAX_CHARS:])
    if alone := _ALONE.fullmatch(ending.rpartition("\n")[2]):
        return alone[1].upper()
    conclusions = [found for pattern in _CONCLUSIONS for found in pattern.finditer(ending)]
    if conclusions := [found for found in conclusions if not _DOUBT.match(ending, found.end(1))]:
        return _unless_hedged(max(conclusions, key=re.Match.end))
    # A reply that goes through the options starts several lines with a letter.
    is_list = sum(bool(_OPENING.match(line)) for line in ending.splitlines()) > 1
    return None if is_list else _letter(reply[:_MAX_CHARS], options)


def _letter(text: str, options: list[str]) -> str | None:
    if alone := _ALONE.fullmatch(text):
        return alone[1].upper()
    spelled = [i for i, option in enumerate(options) if words(option) == words(text)]
    if len(spelled) == 1:
        return ascii_uppercase[spelled[0]]
    opening = _OPENING.match(text)
    return _unless_hedged(opening) if opening and not _DOUBT.match(text, opening.end()) else None


def _unless_hedged(found: re.Match[str]) -> str | None:
    return None if _HEDGE.match(found.string, found.end(1)) else found[1].upper()
