"""Finds the formula that a number in a reply belongs to, such as `6\\sqrt{3}` or `(4, 9)`."""

import re
from dataclasses import dataclass

_LONGEST = 200
WORD = re.compile(r"(?<![\\{\w])[A-Za-z]{3,}")
_TEXT = re.compile(r"\\text\w*\s*\{[^{}]*\}")
_DELIMITED = re.compile(
    r"(?<![\\$])\$\$?(?P<dollars>(?:\\.|[^$\\]){1,400}+)\$\$?(?!\d)"
    r"|\\[(\[](?P<brackets>(?:\\[^)\]]|[^\\]){1,400}+)\\[)\]]",
    re.DOTALL,
)
_CONJUNCTION = re.compile(r"\s*(?:,|,?\s*(?:and|or))\s*")

_CHUNK = re.compile(r"\S+")
_OPERATORS = (*"+-*/=≈^<>≤≥\u00d7·", r"\pm", r"\cup")
_COMMAND = re.compile(r"\\[A-Za-z]+|\b(?:sin|cos|tan|log|ln|exp)\b")
_MATHS = re.compile(r"(?:[-+*/=≈^<>≤≥\u00d7·(){}\[\],.\d\\_!|]|[A-Za-z](?![A-Za-z]{2}))+")
_IRRATIONAL = re.compile(r"\\(?:sqrt|pi)(?![a-z])|[\d)]\^(?!\{?\\circ)")
_TUPLE = re.compile(r"[(\[](?!\d{1,3}(?:,\d{3})+(?:\.\d+)?\))[^,]+,.+[)\]]")
_ALGEBRA = re.compile(r"\d[a-z]\^|[a-z](?:\^\S+)? ?[-+] ?\d|\d ?\+ ?\d*[a-z]")


@dataclass(frozen=True)
class Formula:
    text: str
    start: int
    end: int

    @property
    def result(self) -> str:
        """Its right-hand side. An equation that is set to 0 has no result, and stays whole."""
        *sides, last = re.split(r"(?<![<>])(?<! !)=|\\approx|≈", self.text)
        is_standard_form = last.strip() == "0" and len(sides) == 1 and _ALGEBRA.search(sides[0])
        return self.text if is_standard_form else last.strip()

    @property
    def is_more_than_a_number(self) -> bool:
        """Whether its last number alone would misstate it."""
        result = self.result
        return bool(
            _IRRATIONAL.search(result) or _TUPLE.fullmatch(result) or _ALGEBRA.search(result)
        )


def in_latex(text: str, start: int, end: int) -> list[Formula]:
    """The formulas between LaTeX's delimiters near a span. Two prices are no formula."""
    near = _DELIMITED.finditer(text, max(0, start - 5 * _LONGEST), end + _LONGEST)
    found = (Formula((f["dollars"] or f["brackets"]).strip(" \n.,"), *f.span()) for f in near)
    return [one for one in found if one.text and not WORD.search(_TEXT.sub("", one.text))]


def latex_around(text: str, start: int, end: int) -> Formula | None:
    return next((one for one in in_latex(text, start, end) if one.start < start < one.end), None)


def with_those_before(text: str, last: Formula) -> list[Formula]:
    """The formulas of an enumeration that ends with this one, as in "$1$, $2$ and $3$"."""
    listed = [last]
    for one in reversed(in_latex(text, last.start, last.start)):
        if _CONJUNCTION.fullmatch(text, one.end, listed[0].start):
            listed.insert(0, one)
    return listed


def plain_around(text: str, start: int, end: int) -> Formula:
    """The run of symbols around a span, across the spaces that an operator or a bracket bridges."""
    first = max(start - _LONGEST, text.rfind("\n", max(0, start - _LONGEST), start) + 1, 0)
    chunks = list(_CHUNK.finditer(text[first : end + _LONGEST].partition("\n")[0]))
    words = [chunk[0].replace("**", "").strip("`") for chunk in chunks]
    left = right = next(n for n, chunk in enumerate(chunks) if chunk.end() > start - first)

    def are_joined(place: int) -> bool:
        before, after = words[place : place + 2]
        is_open = _depth("".join(words[left : place + 1])) > 0
        is_closed = _depth("".join(words[place + 1 : right + 1])) < 0
        is_bridged = before.endswith(_OPERATORS) or after.startswith(
            (*_OPERATORS, r"\pi", r"\sqrt")
        )
        is_listed = before.endswith(",") and (is_open or is_closed)
        return (is_bridged or is_listed) and _is_maths(before) and _is_maths(after)

    while right + 1 < len(words) and are_joined(right):
        right += 1
    while left and are_joined(left - 1):
        left -= 1
    formula = " ".join(words[left : right + 1]).rstrip(".,;:!?").removeprefix("- ")
    if not all(map(_is_maths, formula.split())):
        return Formula(text[start:end], start, end)
    while (depth := _depth(formula)) and formula[0 if depth > 0 else -1] in "()[]":
        formula = formula[1:] if depth > 0 else formula[:-1]
    return Formula(formula, first + chunks[left].start(), first + chunks[right].end())


def _is_maths(word: str) -> bool:
    bare = _COMMAND.sub("1", word.rstrip(".,;:!?"))
    return bool(_MATHS.fullmatch(bare)) and not (len(bare) == 2 and bare.isalpha() and bare < "x")


def _depth(text: str) -> int:
    """Open brackets less closed ones. An interval may open with one kind and close with another."""
    return sum(map(text.count, "([")) - sum(map(text.count, ")]"))
