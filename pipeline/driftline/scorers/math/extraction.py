"""Extracts the final answer from a reply. Every rule takes linear time."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

from driftline.core.records import without_reasoning
from driftline.scorers.marks import after_statement, boxes, last_tag
from driftline.scorers.math import formulas
from driftline.scorers.math.notation import as_latex
from driftline.scorers.math.numbers import DIGITS, IN_WORDS, UNIT, plain_number
from driftline.sources.splits import normalise_prompt

Rule = Literal["box", "tag", "hashes", "stated", "number"]
Shape = Literal["number", "word", "constant", "formula", "equation"]
"""What kind of answer is wanted. It decides how much of an unmarked one is read."""

# A minus is a sign only where it cannot be a subtraction, as it is in "7-5".
_NUMBER = (
    r"\b\d{1,4}:\d{1,4}(?!\d)|(?<![\d.,/-])\d+ \d{1,2}/\d{1,2}(?![.,]?\d)"
    rf"|(?:(?<![\w)\]}}])-\\?\$?)?(?<![\d.])(?:{DIGITS})(?:[eE][-+]?\d+|/\d+(?![.,]?\d))?"
    r"|(?<=\.\.)\d+"
)
_LATEX_VALUE = (
    r"-?\\[dt]?frac\{-?\d+\}\{\d+\}|(?<!\d)-?\d*\\sqrt\{\d+\}|(?<!\d)\d+\^(?:\d+|\{-?\d+\})"
    r"|\\pi(?![a-z])|(?<![\w.])\d[\dA-F.]*_(?:\d+|\{\d+\})"
)
_VALUE = re.compile(rf"(?P<value>{_LATEX_VALUE}|{_NUMBER})(?: ?{UNIT})?", re.ASCII)
_SPELLED = re.compile(rf"(?P<value>{IN_WORDS.pattern})", re.IGNORECASE)
_EXPONENT_OF_A_NAME = re.compile(r"(?<=[A-Za-z}])\^(?:\d+|\{-?\d+\})")
_DASH_AS_A_SIGN = re.compile(r"(?<![\d)] )(?<![\w)])\u2013(?=\d)")
_CHANGE_OF_MIND = re.compile(
    r"\b(?:wait|oops|actually|mean|sorry|mistake|wrong|correction|however|but|no|or|perhaps|"
    r"possibly|maybe|alternatively)\b",
    re.I,
)
_DECORATED = re.compile(r"""[~≈"'\s]*-?[\d.]+(?:["'}\s]|[\U0001f300-\U0001faff\u2705])*""")
_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|,\\! ?|\\,(?=\d{3}))(?=\d)")
_BETWEEN_BOXES = re.compile(
    r"(?:[\s$*,;]|\\[()\[\], ]|\\q?quad|(?:\\text\{\s*)?\b(?:and|or)\b(?:\s*\})?)*+"
    r"(?:[a-z](?:_\{?\d\}?)?\s*=[\s$]*)?"
)
_BOLD = re.compile(r"\*\*(?=[^\s*])((?:[^*\n]|\*(?!\*)){1,200}+)\*\*")
_HEADING = re.compile(r"(?i:\b(?:step|part|case|day|week|year|method|option) \d+\b)|^\d+[.)] |:$")
_GOES_ON = re.compile(
    r"=|(?i:\b(?:so|therefore|thus|hence|then|now|finally|leav\w+|mak\w+|giv\w+|total\w*|"
    r"altogether|plus|minus|times|and|which|comes?|amounts?|equals?)\b)"
)
_SUBORDINATE = re.compile(
    r"\(|\b(?:to|of|from|in|for|after|than|with|over|by|at|on|per|across|since|because|as|when|if)\b"
)
RELATION = re.compile(r"[=<>≤≥]|\\[lg]eq?\b")
_AFTERWORD = re.compile(r"[\s*]*(?:\(|(?:This|That|These|Note|If|I|Let|Hope)\b)")
_CHANGES_A_NUMBER = re.compile(r"\\(?![%$])|[\^_(=+*]|\b(?:sin|cos|tan|log|exp|sqrt|root|not)\b")
_SENTENCE_END = re.compile(r"(?<![ap]\.m)(?:[.?]|(?<!\\)!(?! [-+*/=\\]))(?:\s|$)|\n")

_NOISE = r"[\s$*(\\]*$"
_DENIED = re.compile(
    rf"(?i:\bnot|n't|\bnever)(?: be| equal(?: to)?)?{_NOISE}|(?:≠|!=|\\neq?){_NOISE}"
)
_CONTRAST = re.compile(rf"(?:,|\band|\bbut|\(|-) ?not{_NOISE}")
_RESULT_CUE = re.compile(
    r"\b(?:is|are|was|be|equals|equal to|makes|gets?|has|have|gives|leaves)(?: always)?[ :*]+$"
)
_ALTERNATIVE = re.compile(rf"(?i:\bor(?: maybe| perhaps| possibly)?)(?: [a-z] ?=)?{_NOISE}")
_RANGE = re.compile(rf"(?i:\bbetween) \S+ and{_NOISE}")
_QUALIFIER = re.compile(r"[a-z%\d] (?<!results )(?:in|per|for|after|every|each|over|within) \$?$")
_LISTED = re.compile(r"[\d})\]$*](?:,|,? and) $")
_AND = r" \text{ and } "
_LOOK_BACK = 40
_LONGEST_LIST = 200
_MAX_CANDIDATES = 16


def extract(
    reply: str, rules: Iterable[Rule], question: str = "", shape: Shape = "word"
) -> str | None:
    """The answer found by the first rule that finds one, outside any reasoning block."""
    visible = without_reasoning(reply)
    is_a_question = "?" in visible and formulas.WORD.search(visible)
    if is_a_question and normalise_prompt(visible) in normalise_prompt(question):
        return None  # it only repeats the question
    visible = _DASH_AS_A_SIGN.sub("-", as_latex(visible))
    for rule in rules:
        match rule:
            case "box":
                found = _boxed(visible, shape)
            case "tag":
                found = _without_prose(last_tag(visible) or "")
            case "hashes":
                found = _after_hashes(visible, may_be_a_word=shape == "word")
            case "stated":
                found = _stated(visible, question, shape)
            case "number":
                found = _unmarked(visible, question, shape)
        if found and found.strip():
            return found.strip()
    return None


def _boxed(text: str, shape: Shape) -> str | None:
    """The last box, with those right before it. They are one answer, so hedging does not pass."""
    found = boxes(text)[-_MAX_CANDIDATES:]
    adjacent = found[-1:]
    for box in reversed(found[:-1]):
        gap = box.stop + 1, text.rfind("\\", 0, adjacent[0].start)
        if gap[0] > gap[1] or not _BETWEEN_BOXES.fullmatch(text, *gap):
            break
        between = text[slice(*gap)]
        if shape == "number" and "\n" in between and not re.search(r",|and|or", between):
            break  # a step, and then the result
        adjacent.insert(0, box)
    return _AND.join(dict.fromkeys(filter(None, (text[box].strip() for box in adjacent))))


def _after_hashes(text: str, *, may_be_a_word: bool) -> str | None:
    _, hashes, rest = text.rpartition("####")
    line, _, below = rest.strip().partition("\n")
    # "#### Step 2" with text below it is a Markdown heading.
    is_heading = formulas.WORD.search(line) and (
        below.strip() or (line.isalpha() and not may_be_a_word and plain_number(line) is None)
    )
    return _without_prose(line) if hashes and not is_heading else None


def _stated(text: str, question: str, shape: Shape) -> str | None:
    """The sentence that states the answer, unless the reply goes on to change its mind."""
    stated = re.sub(r"\A(?:\$\$|\\\[)\s*", "", after_statement(text) or "")
    sentence, *later = _SENTENCE_END.split(stated, maxsplit=1)
    if any(_VALUE.search(rest) and _CHANGE_OF_MIND.search(rest) for rest in later):
        return None
    aside = r",? (?:because|since|as|which|and not)\b|(?<=\d) \((?!or\b)"
    said = re.split(aside, sentence)[0]
    sentence = said.strip(" *`").removesuffix(r"\]")
    has_words = formulas.WORD.search(sentence) or re.search(r"\b(?:or|is|to)\b", sentence)
    is_a_word = sentence.isalpha() and len(sentence) > 1
    if is_a_word and shape == "word":
        return sentence
    if has_words or is_a_word or _DECORATED.fullmatch(sentence):
        return _unmarked(said, question, shape)
    return sentence.strip("$").removeprefix(r"\(").removesuffix(r"\)")


def _without_prose(marked: str) -> str:
    """`18` for `**18**`, `18 eggs` or `The answer is 18`. Anything less clear stays as it is."""
    marked = marked.strip().strip("*")
    values = [found[0] for found in _VALUE.finditer(marked)]
    is_prose = formulas.WORD.search(marked) and not _CHANGES_A_NUMBER.search(
        marked.replace("**", "")
    )
    return values[0] if is_prose and len(values) == 1 else marked


def _unmarked(text: str, question: str, shape: Shape) -> str | None:
    if shape == "word" and (word := text.strip(" *.\n")).isalpha():
        return word
    text = _THOUSANDS.sub(",", text)
    text = _up_to_the_bold_result(text, question)
    found = formulas.in_latex(text, len(text), len(text)) if shape != "number" else []
    if found := [one for one in found if _could_be(one.text, shape, is_alone=len(found) == 1)]:
        last, before = found[-1], text[max(0, found[-1].start - _LOOK_BACK) : found[-1].start]
        rest = re.sub(r"^ ?≈ ?[\d.]+", "", text[last.end :])
        goes_on = (RELATION if shape == "equation" else _VALUE).search(rest)
        if not (goes_on or _DENIED.search(before)):
            listed = formulas.with_those_before(text, last)
            return _AND.join(_as_wanted(one, shape) for one in listed)
    return _last_number(text, question, shape)


def _could_be(formula: str, shape: Shape, *, is_alone: bool) -> bool:
    """A formula may only name what was asked for, as in "... is the length of $AB$"."""
    if shape == "constant":
        return bool(re.search(r"\d|\\(?:pi|infty|emptyset)", formula))
    if shape == "equation":
        return is_alone or bool(RELATION.search(formula))
    return is_alone or shape == "word" or (len(formula) > 1 and r"\mathbb" not in formula)


def _up_to_the_bold_result(text: str, question: str) -> str:
    """Cuts off what follows the last number in bold, if the numbers there only qualify it."""
    spans = (bold for bold in _BOLD.finditer(text) if not _HEADING.search(bold[1]))
    if not (bolds := [bold for bold in spans if _VALUE.search(bold[1])]):
        return text
    bold, rest, givens = bolds[-1], text[bolds[-1].end() :], _values_in(question)
    if _values_in(bold[1]) <= givens or re.match(r" ?[-+*/^\u00d7\u00f7:]", rest):
        return text
    for place, sentence in enumerate(_SENTENCE_END.split(rest)):
        if later := [*_VALUE.finditer(sentence)]:
            lead = sentence[: later[-1].start()]
            qualifies = _AFTERWORD.match(lead) if place else _SUBORDINATE.search(lead)
            goes_on = _GOES_ON.search(lead) or _CHANGE_OF_MIND.search(sentence)
            is_a_price = lead.endswith("$") and "$" not in bold[1]  # worked out from a count
            if goes_on or not ((qualifies and not is_a_price) or _values_in(sentence) <= givens):
                return text
    return text[: bold.end()]


def _values_in(question: str) -> set[str]:
    return {given["value"] for given in _VALUE.finditer(question)}


def _last_number(text: str, question: str, shape: Shape) -> str | None:
    """The last value that is not denied or copied from the question. None if the reply hedges."""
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
        if formula := _formula_around(last, shape):
            lead = text[max(0, formula.start - _LOOK_BACK) : formula.start]
            if _DENIED.search(lead) or _RANGE.search(lead):
                return None
            is_listed = _ALTERNATIVE.search(lead) or (shape != "number" and _LISTED.search(lead))
            if not is_listed:
                return _as_wanted(formula, shape)
            earlier = _last_number(text[: formula.start][-_LONGEST_LIST:], question, shape)
            return _AND.join(filter(None, (earlier, _as_wanted(formula, shape))))
        if is_alone:
            return last[0]
        if _RANGE.search(before) or (_ALTERNATIVE.search(before) and _differ(candidates[-1], last)):
            return None
        givens = {"1", *_values_in(question)}
        if not (_QUALIFIER.search(before) and last["value"] in givens):
            return last[0]
    return None


def _formula_around(value: re.Match[str], shape: Shape) -> formulas.Formula | None:
    """The formula that a number is part of, unless the number alone is the answer."""
    text, span = value.string, value.span("value")
    latex = formulas.latex_around(text, *span)
    if latex and (shape != "number" or re.search(r"\\[a-z]|\^", latex.result)):
        return latex
    formula = latex or formulas.plain_around(text, *span)
    if not latex and value.end() > span[1] and formula.result.startswith(value["value"]):
        return None  # a number with its unit
    return formula if shape not in ("number", "word") or formula.is_more_than_a_number else None


def _as_wanted(formula: formulas.Formula, shape: Shape) -> str:
    if shape != "number":  # the exact value, and not the decimal that follows it
        formula = replace(formula, text=re.split(r"\\approx|≈", formula.text)[0] or formula.text)
    return formula.text if shape == "equation" else formula.result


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
