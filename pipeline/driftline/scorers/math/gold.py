"""Reads a gold answer as data sets write it: in a solution, in a list, or with a unit."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache

from driftline.scorers.marks import without_text_commands
from driftline.scorers.math.comparison import is_a_word
from driftline.scorers.math.extraction import RELATION, Shape, extract
from driftline.scorers.math.notation import as_latex
from driftline.scorers.math.numbers import UNIT, Quantity, plain_number, quantity
from driftline.sources.templates import as_text, parse_cell

_LABELLED = re.compile(
    r"(?P<value>[-$\\\d.,:/ ]*\d|\\[dt]?frac\{\d+\}\{\d+\})"
    r"(?: (?=.(?:[A-Za-z]{2}|[$%°€£]|[mgl][)\]/^]))|(?=.(?:[A-Za-z]{4}|[$%°€£])))"
    r"[(\[](?P<label>[A-Za-z$%°€£][A-Za-z .'/°-]*(?:\^\{?[23]\}?)?)[)\]]"
)
"""A number, and a word or a unit in brackets. `2(a-b)` is a product."""
_FRACTION = re.compile(r"-?\\[dt]?frac(?:\{-?\d+\}\{\d+\}|\d\d)|[\d:]+")
_LETTER = re.compile(r"\(?([A-J])\)?")
_LONGEST = 200


@dataclass(frozen=True)
class Gold:
    amount: Quantity
    label: str = ""
    """What is counted, as "pears" in `9 (pears)`. An answer may repeat it."""

    def __str__(self) -> str:
        return " ".join(filter(None, (self.amount.value, self.amount.unit)))

    def without_label(self, answer: str) -> str:
        """An answer without the label, or with any unit out of its brackets."""
        text = without_text_commands(answer).strip()
        if self.label and text.casefold().endswith(self.label.casefold()):
            return text[: -len(self.label)].strip()
        found = len(text) <= _LONGEST and _LABELLED.fullmatch(text)
        if not found:
            return answer
        is_the_same = found["label"].casefold() == self.label.casefold()
        return found["value"] if is_the_same else f"{found['value']} {found['label']}"

    @property
    def shape(self) -> Shape:
        value = self.amount.value
        if plain_number(value) is not None or _FRACTION.fullmatch(value):
            return "number"
        if is_a_word(value) or self.letter:
            return "word"
        if RELATION.search(value):
            return "equation"
        has_variables = re.search(r"[A-Za-z]", re.sub(r"\\[A-Za-z]+", "", value))
        return "formula" if has_variables else "constant"

    @property
    def letter(self) -> str | None:
        """The option of a multiple-choice question, if it is one."""
        found = _LETTER.fullmatch(without_text_commands(self.amount.value).strip())
        return found[1] if found else None


@lru_cache(maxsize=4096)
def read_gold(written: str) -> Gold:
    marked = extract(written, ("box", "tag", "hashes", "stated"))
    parts = [_one(part) for part in _parts(marked or written.strip())]
    distinct = {plain_number(one.amount.value) or one.amount.value: one for one in parts}
    if len(distinct) == 1:
        return parts[0]
    return Gold(Quantity(", ".join(one.amount.value for one in distinct.values())))


def _parts(text: str) -> list[str]:
    """The entries of a list of texts. Two numbers in brackets are an interval, and stay whole."""
    listed = parse_cell(text)
    if not (listed and isinstance(listed, list)):
        parts = text.split("; ")
        return parts if all(map(_LABELLED.fullmatch, parts)) else [text]
    is_a_list = len(listed) == 1 or all(isinstance(entry, str) for entry in listed)
    return list(map(as_text, listed)) if is_a_list else [text]


def _one(written: str) -> Gold:
    text = as_latex(written).strip()
    if enclosed := re.fullmatch(r"\$+([^$]+)\$+\.?|\\[(\[](.+)\\[)\]]", text):
        text = (enclosed[1] or enclosed[2]).strip()
    found = len(text) <= _LONGEST and _LABELLED.fullmatch(without_text_commands(text))
    if not found:
        return Gold(quantity(text))
    value, label = found["value"], found["label"].strip()
    measured = quantity(f"1 {label}") if re.match(UNIT, label) else Quantity("1")
    own = quantity(value)
    return Gold(replace(own, unit=own.unit or measured.unit), "" if measured.unit else label)
