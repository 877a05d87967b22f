"""Extracts the final answer from a reply. Every rule takes linear time."""

import re
from collections.abc import Iterable
from typing import Literal

from driftline.core.records import without_reasoning
from driftline.scorers.marks import after_statement, last_box, last_tag
from driftline.scorers.math.numbers import DIGITS, IN_WORDS, UNIT, plain_number
from driftline.sources.splits import normalise_prompt

Rule = Literal["box", "tag", "hashes", "stated", "number"]

# A minus is a sign only where it cannot be a subtraction, as it is in "7-5".
_NUMBER = (
    r"\b\d{1,4}:\d{1,4}(?!\d)|(?<![\d.,/-])\d+ \d{1,2}/\d{1,2}(?![.,]?\d)"
    rf"|(?:(?<![\w)\]}}])-\\?\$?)?(?<![\d.])(?:{DIGITS})(?:[eE][-+]?\d+|/\d+(?![.,]?\d))?"
    r"|(?<=\.\.)\d+"
)
_LATEX_VALUE = (
    r"-?\\[dt]?frac\{-?\d+\}\{\d+\}|(?<!\d)-?\d*\\sqrt\{\d+\}|(?<!\d)\d+\^(?:\d+|\{-?\d+\})"
)
_VALUE = re.compile(rf"(?P<value>{_LATEX_VALUE}|{_NUMBER})(?: ?{UNIT})?", re.ASCII)
_SPELLED = re.compile(rf"(?P<value>{IN_WORDS.pattern})", re.IGNORECASE)
_EXPONENT_OF_A_NAME = re.compile(r"(?<=[A-Za-z}])\^(?:\d+|\{-?\d+\})")
_DASH_AS_A_SIGN = re.compile(r"(?<![\d)] )(?<![\w)])\u2013(?=\d)")
_CHANGE_OF_MIND = re.compile(
    r"\b(?:wait|oops|actually|mean|sorry|mistake|wrong|correction|however|but|no|or)\b", re.I
)
_DECORATED = re.compile(r"""[~≈"'\s]*-?[\d.]+(?:["'}\s]|[\U0001f300-\U0001faff\u2705])*""")
_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,(?=\d{3}))(?=\d)")
# Thin and no-break spaces group digits as commas do. A plain space may separate two numbers.
_SPACED_GROUPS = re.compile(r"(?<!\d)\d{1,3}(?:[\u00a0\u2009\u202f]\d{3}(?!\d))+")
_WORD = re.compile(r"(?<![\\{\w])[A-Za-z]{3,}")
_CHANGES_A_NUMBER = re.compile(r"\\(?![%$])|[\^_(=+*]|\b(?:sin|cos|tan|log|exp|sqrt|root|not)\b")
_SENTENCE_END = re.compile(r"(?<![ap]\.m)[.!?](?:\s|$)|\n")

_NOISE = r"[\s$*(\\]*$"
_DENIED = re.compile(
    rf"(?i:\bnot|n't|\bnever)(?: be| equal(?: to)?)?{_NOISE}|(?:≠|!=|\\neq?){_NOISE}"
)
_CONTRAST = re.compile(rf"(?:,|\band|\bbut|\(|-) ?not{_NOISE}")
_RESULT_CUE = re.compile(
    r"\b(?:is|are|was|be|equals|equal to|makes|gets?|has|have|gives|leaves)(?: always)?[ :*]+$"
)
_ALTERNATIVE = re.compile(rf"(?i:\bor(?: maybe| perhaps| possibly)?){_NOISE}")
_RANGE = re.compile(rf"(?i:\bbetween) \S+ and{_NOISE}")
_QUALIFIER = re.compile(r"[a-z%\d] (?<!results )(?:in|per|for|after|every|each|over|within) \$?$")
_LOOK_BACK = 40
_LONGEST_FORMULA = 200
_MAX_CANDIDATES = 16


def extract(
    reply: str, rules: Iterable[Rule], question: str = "", *, may_be_a_word: bool = True
) -> str | None:
    """The answer found by the first rule that finds one, outside any reasoning block."""
    visible = without_reasoning(reply).replace("\u2212", "-")
    visible = _DASH_AS_A_SIGN.sub("-", visible)
    is_a_question = "?" in visible and _WORD.search(visible)
    if is_a_question and normalise_prompt(visible) in normalise_prompt(question):
        return None  # it only repeats the question
    visible = _SPACED_GROUPS.sub(lambda number: ",".join(number[0].split()), visible)
    for rule in rules:
        match rule:
            case "box":
                found = _boxed(visible)
            case "tag":
                found = _without_prose(last_tag(visible) or "")
            case "hashes":
                found = _after_hashes(visible, may_be_a_word)
            case "stated":
                found = _stated(visible, question, may_be_a_word)
            case "number":
                found = _last_number(visible, question)
        if found and found.strip():
            return found.strip()
    return None


def _boxed(text: str) -> str | None:
    """The last box. Two boxes joined by "or" are returned together, so hedging does not pass."""
    last = last_box(text)
    earlier = text.rpartition(r"\boxed")[0]
    is_alternative = re.search(r"\}[\s$\\)]*or[\s$\\(]*$", earlier[-_LOOK_BACK:])
    other = last_box(earlier) if last and is_alternative else None
    return f"{other} \\text{{ or }} {last}" if other and other != last else last


def _after_hashes(text: str, may_be_a_word: bool) -> str | None:
    _, hashes, rest = text.rpartition("####")
    line, _, below = rest.strip().partition("\n")
    # "#### Step 2" with text below it is a Markdown heading.
    is_heading = _WORD.search(line) and (
        below.strip() or (line.isalpha() and not may_be_a_word and plain_number(line) is None)
    )
    return _without_prose(line) if hashes and not is_heading else None


def _stated(text: str, question: str, may_be_a_word: bool) -> str | None:
    """The sentence that states the answer, unless the reply goes on to change its mind."""
    stated = re.sub(r"\A(?:\$\$|\\\[)\s*", "", after_statement(text) or "")
    sentence, *later = _SENTENCE_END.split(stated, maxsplit=1)
    if any(_VALUE.search(rest) and _CHANGE_OF_MIND.search(rest) for rest in later):
        return None
    aside = r",? (?:because|since|as|which|and not)\b|(?<=\d) \((?!or\b)"
    sentence = re.split(aside, sentence)[0].strip(" *`").removesuffix(r"\]")
    has_words = _WORD.search(sentence) or re.search(r"\b(?:or|is|to)\b", sentence)
    is_a_word = sentence.isalpha() and len(sentence) > 1
    if is_a_word and may_be_a_word:
        return sentence
    if has_words or is_a_word or _DECORATED.fullmatch(sentence):
        return _last_number(sentence, question)
    return sentence.strip("$").removeprefix(r"\(").removesuffix(r"\)")


def _without_prose(marked: str) -> str:
    """`18` for `**18**`, `18 eggs` or `The answer is 18`. Anything less clear stays as it is."""
    marked = marked.strip().strip("*")
    values = [found[0] for found in _VALUE.finditer(marked)]
    is_prose = _WORD.search(marked) and not _CHANGES_A_NUMBER.search(marked.replace("**", ""))
    return values[0] if is_prose and len(values) == 1 else marked


def _last_number(text: str, question: str) -> str | None:
    """The last value that is not denied or copied from the question. None if the reply hedges."""
    text = _THOUSANDS.sub(",", text)
    exponents = {found.end() for found in _EXPONENT_OF_A_NAME.finditer(text)}
    candidates = [c for c in _VALUE.finditer(text) if not {c.end(), c.end() + 1} & exponents]
    if not candidates:
        spelled = _SPELLED.finditer(text)
        candidates = [c for c in spelled if _is_offered(c) and plain_number(c[0]) is not None]
    del candidates[:-_MAX_CANDIDATES]
    while candidates:
        last = candidates.pop()
        before = text[max(0, last.start() - _LOOK_BACK) : last.start()]
        is_alone = not candidates or _SENTENCE_END.search(text, candidates[-1].end(), last.start())
        if _DENIED.search(before):
            if is_alone or _CONTRAST.search(before):
                continue
            return None  # in "4 + 4 is not 10", the 4 is no answer either
        if formula := _formula_around(last):
            return formula
        if is_alone:
            return last[0]
        if _RANGE.search(before) or (_ALTERNATIVE.search(before) and _differ(candidates[-1], last)):
            return None
        givens = ("1", *(given["value"] for given in _VALUE.finditer(question)))
        if not (_QUALIFIER.search(before) and last["value"] in givens):
            return last[0]
    return None


def _formula_around(value: re.Match[str]) -> str | None:
    """If the number is part of a LaTeX formula, that formula's right-hand side."""
    before = value.string[max(0, value.start() - _LONGEST_FORMULA) : value.start()]
    after = value.string[value.start() : value.end() + _LONGEST_FORMULA]
    *outside, start = re.split(r"(?<!\\)\$|\\[(\[]", before)
    end, *beyond = re.split(r"(?<!\\)\$(?!\d)|\\[)\]]", after, maxsplit=1)
    formula = re.split(r"=|\\approx", start + end)[-1].strip()
    without_text = re.sub(r"\\text\{.*?\}", "", formula)
    is_latex = re.search(r"\\[a-z]|\^", formula) and not _WORD.search(without_text)
    return formula if outside and beyond and is_latex and "$" not in formula else None


def _is_offered(spelled: re.Match[str]) -> bool:
    """Whether a number word is given as a result, unlike those in "one of the two ways"."""
    text, start = spelled.string, spelled.start()
    if start < _LOOK_BACK and len(text[:start].strip(" *") + text[spelled.end() :].strip()) < 4:
        return True  # the number is all that the text says
    return bool(_RESULT_CUE.search(text[max(0, start - _LOOK_BACK) : start]))


def _differ(first: re.Match[str], second: re.Match[str]) -> bool:
    """Whether two values conflict. "3/4 or 0.75" and "120 minutes or 2 hours" do not."""
    units = [found[0][len(found["value"]) :].strip() for found in (first, second)]
    is_conversion = units[0] != units[1] and (all(units) or "%" in units)
    values = [plain_number(found["value"]) for found in (first, second)]
    return not is_conversion and None not in values and values[0] != values[1]
