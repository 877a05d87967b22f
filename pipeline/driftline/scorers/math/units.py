"""Splits an answer into its value and its unit, since math-verify throws units away."""

import re
from dataclasses import dataclass

from driftline.scorers.marks import without_text_commands
from driftline.scorers.math.numbers import SCALES

_METRE, _LITRE = "met(?:er|re)s?", "lit(?:er|re)s?"
_UNITS = {
    "%": r"\\?%|per ?cent",
    **{scale: f"{scale}s?" for scale in SCALES},
    "a.m.": r"a\.?m\.?",
    "p.m.": r"p\.?m\.?",
    "mm": f"mm|milli{_METRE}",
    "cm": f"cm|centi{_METRE}",
    "km": f"km|kilo{_METRE}",
    "m": f"m|{_METRE}",
    "in": "inch(?:es)?",
    "ft": "ft|foot|feet",
    "yd": "yd|yards?",
    "mi": "miles?",
    "mg": "mg|milligrams?",
    "kg": "kg|kilograms?",
    "g": "g|grams?",
    "lb": "lbs?|pounds?",
    "oz": "oz|ounces?",
    "ml": f"ml|milli{_LITRE}",
    "l": _LITRE,
    "s": "secs?|seconds?",
    "min": "mins?|minutes?",
    "h": "hrs?|hours?",
    **{name: f"{name}s?" for name in ("day", "week", "month", "year", "dollar", "cent")},
}
UNIT = rf"(?i:{'|'.join(_UNITS.values())})(?![A-Za-z])"
_GAP = r"(?:\s|\\[ ,;!]|~)*"
_ALTERS_A_VALUE = (
    "or|not|pi|sqrt|times|plus|minus|squared|cubed|factorial|dozen|hundred|half|halves"
)
_WORDS = rf"(?:[\s/-]*+(?!(?:{_ALTERS_A_VALUE}|thirds?|[a-z]+ths)\b)[A-Za-z]++)*+"
_MEASURED = re.compile(rf"(.*?[\d}})])({_GAP})({UNIT})(?:\^\{{?[23]\}}?)?{_WORDS}\.?", re.DOTALL)
_COUNTED = re.compile(rf"([-$\\\d.,]*\d){_GAP}(?=[A-Za-z/-]{{3}})(?<=\s){_WORDS}\.?")
_ONLY_A_NUMBER = re.compile(r"[-$\\\d.,:/{}]+|\\[dt]?frac[\d{}]+")
_LONGEST = 200
_BASE = re.compile(r"([0-9A-F.]+)_\{?(\d+)\}?")


@dataclass(frozen=True)
class Quantity:
    value: str
    unit: str | None = None
    """A measure, `%`, a word such as `million`, `a.m.` or `p.m.`, or a base as in `base 8`."""


def quantity(answer: str) -> Quantity:
    text = without_text_commands(answer).strip()
    if len(text) > _LONGEST:
        return Quantity(answer)
    if based := _BASE.fullmatch(text):
        if re.search(r"\d", based[1]):  # A_1 is a name
            return Quantity(based[1], f"base {based[2]}")
    elif measured := _MEASURED.fullmatch(text):
        value, gap, written = measured.groups()
        # In `2m` and `x + 2 m`, the letter is a variable.
        is_variable = written.isalpha() and len(written) <= 2 and text == answer.strip()
        is_variable &= not _ONLY_A_NUMBER.fullmatch(value) or (len(written) == 1 and not gap)
        if not is_variable:
            unit = next(name for name, form in _UNITS.items() if re.fullmatch(form, written, re.I))
            return Quantity(value, unit)
    elif counted := _COUNTED.fullmatch(text):  # as in "18 eggs"
        return Quantity(counted[1])
    return Quantity(answer)
