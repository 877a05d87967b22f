"""Decides whether two answers are equal: exactly where possible, or else with math-verify."""

import math
import re
from dataclasses import replace
from itertools import pairwise
from string import ascii_lowercase

from driftline.scorers.marks import without_text_commands
from driftline.scorers.math.numbers import SCALES, Quantity, is_rounded, plain_number
from driftline.scorers.math.pool import POOL

_LAYOUT = re.compile(r"\\(?:left|right)\b|\\[!,; ]|\$|(?<!\w)\s+|\s+(?!\w)")
_FACTORS = {"%": "0.01", **{scale: str(factor) for scale, factor in SCALES.items()}}
_NAMES_A_VALUE = re.compile(
    r"(?<![\\A-Za-z])[A-Za-z]|(?<!\{)[,;]|\\(?:alpha|beta|gamma|theta|lambda|angle)"
)
_ASKS_FOR_A_PERCENTAGE = r"percent|per cent|%(?![^?]*[.?]\s[^?]*\?)"
"""A % sign counts only if no other question follows the sentence that it is in."""
_SEVERAL = re.compile(r",(?!\d{3})|[;<>]|\b(?:or|and)\b|\\(?:pm|cup|[lg]eq?)(?![a-z])")
_ARGUMENTS = re.compile(r"(?<=[A-Za-z])\([^()]*\)|_\{[^{}]*\}")
_EQUALS = re.compile(r"(?<![<>!])=")
_VARIABLE = re.compile(r"(?<![\\A-Za-z])[A-Za-z]")
_CLOCK = re.compile(r"0?(\d{1,2}:\d\d)")
_FRACTION = re.compile(r"\\frac\{(-?\d+)\}\{(\d+)\}|\\frac(\d)(\d)|(\d+)/(\d+)")
_ONE_FRACTION = re.compile(r"^(-?)\\frac\{(\d+)\}\{(\d+)\}$")
_OPERATION = re.compile(
    r"(?<=[\w)}\]!])[-+]|(?<!\\)[*/!\u00d7\u00f7]|\^(?!\{?\\circ)|(?<=[\d)])\("
    r"|\\(?:cdot|times|div|frac|sqrt|d?binom|sum|prod|int|log|ln|sin|cos|tan|lfloor|lceil)(?![a-z])"
)


def same(gold: Quantity, given: Quantity, question: str, timeout: float) -> bool:
    """Compares two answers. A unit may be omitted, but % or "million" only if it is understood."""
    if "=" not in gold.value and _is_unsolved(given.value, question, timeout):
        return False
    is_bare = gold.value.count("=") == 1 and "=" not in given.value
    if is_bare and _asks_for_its_left_side(question, gold.value):
        gold = replace(gold, value=gold.value.partition("=")[2])
    factors = {gold.unit, given.unit} & _FACTORS.keys()
    if gold.unit == given.unit or not factors:
        is_compatible = gold.unit == given.unit or None in (gold.unit, given.unit)
        return is_compatible and _equal(gold.value, given.value, timeout)
    if None in (gold.unit, given.unit):
        [unit] = factors
        word = _ASKS_FOR_A_PERCENTAGE if unit == "%" else str(unit)
        is_understood = gold.unit == "%" or re.search(word, question, re.IGNORECASE)
        if is_understood and _equal(gold.value, given.value, timeout):
            return True
    return _equal(_scaled(gold), _scaled(given), timeout)


def _equal(gold: str, answer: str, timeout: float) -> bool:
    if (bare_gold := _normalised(gold)) == (bare := _normalised(answer)):
        return True
    gold_value, value = (plain_number(_ONE_FRACTION.sub(r"\1\2/\3", x)) for x in (bare_gold, bare))
    if gold_value is not None and value is not None:
        return gold_value == value or is_rounded(bare_gold, value) or is_rounded(bare, gold_value)
    # math-verify would read a clock time as a division.
    if (times := _CLOCK.fullmatch(bare_gold)) and re.fullmatch(r"[\d:]+", bare):
        return bare.removeprefix("0") == times[1] or f"{bare}:00" == times[1]
    if is_a_word(gold):  # math-verify would multiply its letters
        return bare_gold.casefold() == bare.casefold()
    if not _SEVERAL.search(gold) and len(options := _options(answer)) > 1:
        return all(_equal(gold, option, timeout) for option in options)
    # math-verify reads only the last side of `17 = 18`, and none of `15 - 15 = 0`.
    sides = _EQUALS.split(answer)
    claims = [c for c in pairwise(sides) if not _NAMES_A_VALUE.search(_normalised(" ".join(c)))]
    if claims and claims[-1][1] is sides[-1] and "=" not in gold:
        return all(_equal(left, right, timeout) for left, right in [(gold, sides[-1]), *claims])
    holds = all(_equal(left, right, timeout) for left, right in claims)
    return holds and bool(POOL.ask("equal", [gold, answer], timeout))


def _options(answer: str) -> list[str]:
    """The values that "or" or "and" joins, without brackets around a whole aside."""
    parts = re.split(r"\b(?:or|and)\b", without_text_commands(answer).replace("(or", "or"))
    bare = (part.strip(" ,") for part in parts)
    return [part.removesuffix(")") if part.count(")") > part.count("(") else part for part in bare]


def _is_unsolved(answer: str, question: str, timeout: float) -> bool:
    """Whether an answer is an equation such as `2x + 3 = 7`, whose right side is no result.

    `x + 2y = 7` gives a result, and so does an equation whose left side the question asks for.
    """
    sides = _EQUALS.split(answer)
    if len(sides) != 2 or _asks_for_its_left_side(question, answer):
        return False
    left = _ARGUMENTS.sub("", _normalised(sides[0]))
    terms, variables = re.split(r"(?<!^)(?<!\{)[-+]", left), set(_VARIABLE.findall(left))
    has_numbers = any(re.search(r"(?<![_\d])\d", term) for term in terms)
    is_polynomial = len(variables) == 1 and not re.search(r"frac|/|\^\{-", left)
    is_standard = _normalised(sides[1]) in ("0", "1") or _normalised(answer) in _normalised(
        question
    )
    if not (variables and len(terms) > 1 and has_numbers and (is_polynomial or is_standard)):
        return False
    return not _equal(sides[0], sides[1], timeout)


def _asks_for_its_left_side(question: str, equation: str) -> bool:
    left, asked = _normalised(equation.partition("=")[0]), _normalised(question)
    return len(left) > 2 and left in asked and f"{left}=" not in asked


def _normalised(answer: str) -> str:
    """Strips the LaTeX and spacing that only change how an answer looks."""
    text = without_text_commands(answer).replace(r"\$", "").strip()
    return re.sub(r"\\[dt]frac", r"\\frac", _LAYOUT.sub("", text)).removesuffix(".")


def _scaled(amount: Quantity) -> str:
    if (factor := _FACTORS.get(amount.unit or "")) is None:
        return amount.value
    value, by = plain_number(amount.value), plain_number(factor)
    return rf"({amount.value}) \cdot {factor}" if value is None or by is None else str(value * by)


def is_a_word(text: str) -> bool:
    """Whether text is a word, and not a product of variables such as `xyz` or `abc`."""
    letters = _normalised(text).lower()
    is_run = "".join(sorted(letters)) in ascii_lowercase
    return bool(re.fullmatch(r"(?=.*[aeiou])[a-z]{3,}", letters)) and not is_run


def is_evaluated(answer: str, gold: str) -> bool:
    """Whether an answer has no more operations than the gold one. Reduced fractions are free."""

    def operations(text: str) -> int:
        return len(_OPERATION.findall(_FRACTION.sub(reduced, _normalised(text).rpartition("=")[2])))

    def reduced(fraction: re.Match[str]) -> str:
        top, bottom = (int(part) for part in fraction.groups() if part)
        return "0" if math.gcd(top, bottom) == 1 and bottom > 1 else fraction[0]

    return operations(re.sub(r"(?<=\d)[eE][-+]", "e", answer)) <= operations(gold)
