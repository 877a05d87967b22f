"""Finding the one answer that a reply commits to. Every rule takes linear time."""

import re
from collections.abc import Iterable
from typing import Literal

from driftline.records import without_reasoning
from driftline.scorers.marks import after_statement, last_box, last_tag
from driftline.scorers.math.numbers import DIGITS, IN_WORDS, plain_number
from driftline.scorers.math.units import UNIT

Rule = Literal["box", "tag", "hashes", "stated", "number"]

# A minus is a sign only where it cannot be a subtraction, as it is in "7-5".
_NUMBER = (
    r"\b\d{1,2}:\d\d(?!\d)"
    rf"|(?:(?<![\w)\]}}])-\\?\$?)?(?<![\d.])(?:{DIGITS})(?:[eE][-+]?\d+|/\d+(?![.,]?\d))?"
    r"|(?<=\.\.)\d+"
)
_LATEX_VALUE = (
    r"-?\\[dt]?frac\{-?\d+\}\{\d+\}|(?<!\d)-?\d*\\sqrt\{\d+\}|(?<!\d)\d+\^(?:\d+|\{-?\d+\})"
)
_VALUE = re.compile(rf"(?P<value>{_LATEX_VALUE}|{_NUMBER})(?: ?{UNIT})?", re.ASCII)
_SPELLED = re.compile(rf"(?P<value>{IN_WORDS.pattern})", re.IGNORECASE)
_EXPONENT_OF_A_NAME = re.compile(r"(?<=[A-Za-z}])\^(?:\d+|\{-?\d+\})")
_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|,\\!)(?=\d)")
_WORD = re.compile(r"(?<![\\{\w])[A-Za-z]{3,}")
_CHANGES_A_NUMBER = re.compile(r"\\(?![%$])|[\^_(=+*]|\b(?:sin|cos|tan|log|exp|sqrt|root|not)\b")
_SENTENCE_END = re.compile(r"(?<![ap]\.m)[.!?](?:\s|$)|\n")

_NOISE = r"[\s$*(\\]*$"
_DENIED = re.compile(
    rf"(?i:\bnot|n't|\bnever)(?: be| equal(?: to)?)?{_NOISE}|(?:≠|!=|\\neq?){_NOISE}"
)
_ALTERNATIVE = re.compile(rf"(?i:\bor(?: maybe| perhaps| possibly)?){_NOISE}")
_RANGE = re.compile(rf"(?i:\bbetween) \S+ and{_NOISE}")
_QUALIFIER = re.compile(r"[a-z%\d] (?<!results )(?:in|per|for|after|every|each|over|within) \$?$")
_LOOK_BACK = 40
_MOST_CANDIDATES = 16


def extract(reply: str, rules: Iterable[Rule], question: str = "") -> str | None:
    """The answer found by the first rule that finds one, outside any reasoning block."""
    visible = without_reasoning(reply).replace("\u2212", "-")
    if (
        question
        and _words(visible) in _words(question)
        and _WORD.search(visible)
        and "?" in visible
    ):
        return None  # it only repeats the question
    for rule in rules:
        match rule:
            case "box":
                found = last_box(visible)
            case "tag":
                found = _without_prose(last_tag(visible) or "")
            case "hashes":
                found = _after_hashes(visible)
            case "stated":
                found = _stated(visible, question)
            case "number":
                found = _last_number(visible, question)
        if found and found.strip():
            return found.strip()
    return None


def _words(text: str) -> str:
    return " ".join(text.casefold().split())


def _after_hashes(text: str) -> str | None:
    _, hashes, rest = text.rpartition("####")
    line, _, below = rest.strip().partition("\n")
    # "#### Step 2" with text below it is a Markdown heading.
    is_heading = below.strip() and _WORD.search(line)
    return _without_prose(line) if hashes and not is_heading else None


def _stated(text: str, question: str) -> str | None:
    """The sentence that states the answer, unless a later number may be a change of mind."""
    sentence, *later = _SENTENCE_END.split(after_statement(text) or "", maxsplit=1)
    if any(map(_VALUE.search, later)):
        return None
    sentence = re.split(r",? (?:because|since|as|which|and not)\b", sentence)[0].strip(" *")
    has_words = _WORD.search(sentence) or re.search(r"\b(?:or|is|to)\b", sentence)
    if has_words and not sentence.isalpha():
        return _last_number(sentence, question)
    return sentence.strip("$").removeprefix(r"\(").removesuffix(r"\)")


def _without_prose(marked: str) -> str:
    """`18` for `**18**`, `18 eggs` or `The answer is 18`. Anything less clear stays as it is."""
    marked = marked.strip().strip("*")
    values = [found[0] for found in _VALUE.finditer(marked)]
    is_prose = _WORD.search(marked) and not _CHANGES_A_NUMBER.search(marked.replace("**", ""))
    return values[0] if is_prose and len(values) == 1 else marked


def _last_number(text: str, question: str) -> str | None:
    """The last value that is neither denied nor a given of the question. None if it is hedged."""
    text = _EXPONENT_OF_A_NAME.sub("", _THOUSANDS.sub(",", text))
    candidates = list(_VALUE.finditer(text))
    if not candidates:  # "one" is more often a pronoun
        candidates = [c for c in _SPELLED.finditer(text) if c[0].lower() != "one" or len(text) < 6]
    del candidates[:-_MOST_CANDIDATES]
    while candidates:
        last = candidates.pop()
        before = text[max(0, last.start() - _LOOK_BACK) : last.start()]
        if _DENIED.search(before):
            continue
        if not candidates or _SENTENCE_END.search(text, candidates[-1].end(), last.start()):
            return last[0]
        if _RANGE.search(before) or (_ALTERNATIVE.search(before) and _differ(candidates[-1], last)):
            return None
        givens = ("1", *(given["value"] for given in _VALUE.finditer(question)))
        if not (_QUALIFIER.search(before) and last["value"] in givens):
            return last[0]
    return None


def _differ(first: re.Match[str], second: re.Match[str]) -> bool:
    """Not so in "3/4 or 0.75", or in "120 minutes or 2 hours", where each has its own unit."""
    units = [found[0][len(found["value"]) :].strip() for found in (first, second)]
    is_conversion = units[0] != units[1] and (all(units) or "%" in units)
    values = [plain_number(found["value"]) for found in (first, second)]
    return not is_conversion and None not in values and values[0] != values[1]
