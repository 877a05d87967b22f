"""Finding the one answer that a reply commits to. Every rule takes linear time."""

import re
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import Literal

from driftline.records import without_reasoning

Rule = Literal["box", "tag", "hashes", "number"]

_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox)\s*\{|\\.|[{}]", re.DOTALL)
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
# A minus is a sign only where it cannot be a subtraction, as it is in "7-5".
_NUMBER_IN_PROSE = re.compile(
    rf"(?:(?<![\w)\]}}])-\\?\$?)?(?<![\d.])(?:{_DIGITS})(?:[eE][-+]?\d+|/\d+(?![.,]?\d))?"
    r"|(?<=\.\.)\d+",
    re.ASCII,
)
_PLAIN_NUMBER = re.compile(rf"([-+]?)({_DIGITS})(?:[eE]([-+]?\d{{1,3}})|/(\d+))?", re.ASCII)
_LATEX_VALUE = re.compile(
    r"-?\\[dt]?frac\{-?\d+\}\{\d+\}|(?<!\d)-?\d*\\sqrt\{\d+\}|(?<!\d)\d+\^(?:\d+|\{-?\d+\})"
)
_EXPONENT_OF_A_NAME = re.compile(r"(?<=[A-Za-z}])\^(?:\d+|\{-?\d+\})")
_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|,\\!)(?=\d)")
_WORD = re.compile(r"(?<![\\{\w])[A-Za-z]{3,}")
_CHANGES_A_NUMBER = re.compile(r"[\\^_(=+*]|\b(?:sin|cos|tan|log|exp|sqrt|root|not|\w+illion)\b")
_DECORATION = re.compile(r"\\[$!,;]|\$|\\[()]")


def extract(reply: str, rules: Iterable[Rule]) -> str | None:
    """The answer found by the first rule that finds one, outside any reasoning block."""
    visible = without_reasoning(reply).replace("\u2212", "-")
    for rule in rules:
        if found := (_RULES[rule](visible) or "").strip():
            return found
    return None


def plain_number(answer: str) -> Fraction | None:
    """The exact value of `1,234`, `-0.50`, `$3`, `1e3` or `3/4`. None for anything else."""
    bare = _DECORATION.sub("", answer.replace("{,}", ",")).strip().removesuffix(".")
    match = _PLAIN_NUMBER.fullmatch(bare)
    if match is None:
        return None
    sign, digits, exponent, denominator = match.groups()
    try:
        value = Fraction(sign + digits.replace(",", "")) * Fraction(10) ** int(exponent or 0)
        return value / int(denominator or 1)
    except (ZeroDivisionError, ValueError):  # x/0, or more digits than int() will read
        return None


def _last_box(text: str) -> str | None:
    found = None
    opened: list[int | None] = []  # where each open box's content starts; None for a plain brace
    for token in _BOX_OR_BRACE.finditer(text):
        if token[0] == "}":
            if opened and (start := opened.pop()) is not None:
                found = slice(start, token.start())
        elif token[0] == "{":
            opened.append(None)
        elif token[0].endswith("{") and token[0] != r"\{":
            opened.append(token.end())
    return text[found] if found else None


def _last_tag(text: str) -> str | None:
    before, closed, _ = text.rpartition("</answer>")
    _, opened, inside = before.rpartition("<answer>")
    return _without_prose(inside) if opened and closed else None


def _after_hashes(text: str) -> str | None:
    _, hashes, rest = text.rpartition("####")
    line, _, below = rest.strip().partition("\n")
    # "#### Step 2" with text below it is a Markdown heading.
    is_heading = below.strip() and _WORD.search(line)
    return _without_prose(line) if hashes and not is_heading else None


def _without_prose(marked: str) -> str:
    """`18` for `**18**`, `18 eggs` or `The answer is 18`. Anything less clear stays as it is."""
    marked = marked.strip().strip("*")
    numbers = _NUMBER_IN_PROSE.findall(marked)
    is_prose = _WORD.search(marked) and not _CHANGES_A_NUMBER.search(marked.replace("**", ""))
    return numbers[0] if is_prose and len(numbers) == 1 else marked


def _last_number(text: str) -> str | None:
    text = _EXPONENT_OF_A_NAME.sub("", _THOUSANDS.sub(",", text))
    # On a tie the first wins, so the 2 in a root or a power does not stand for the whole.
    candidates = [*_LATEX_VALUE.finditer(text), *_NUMBER_IN_PROSE.finditer(text)]
    return max(candidates, key=re.Match.end)[0] if candidates else None


_RULES: dict[Rule, Callable[[str], str | None]] = {
    "box": _last_box,
    "tag": _last_tag,
    "hashes": _after_hashes,
    "number": _last_number,
}
