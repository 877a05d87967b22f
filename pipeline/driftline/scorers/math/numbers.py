"""Parses numbers, in digits or in English words, and the units that follow them."""

import re
from dataclasses import dataclass
from fractions import Fraction

from driftline.scorers.marks import without_text_commands

DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}

_PLAIN = re.compile(rf"([-+]?)({DIGITS})(?:[eE]([-+]?\d{{1,3}})|/(\d+))?", re.ASCII)
_POWER_OF_TEN = re.compile(r" ?(?:\\times|\\cdot|[*·\u00d7]) ?10\^(?:\{(-?\d{1,3})\}|(-?\d{1,3}))$")
_DECORATION = re.compile(r"\\[$!,;]|[$€£°`]|\\[()]")
_UP_TO_NINETEEN = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_SMALL = {word: n for n, word in enumerate(_UP_TO_NINETEEN.split())}
_SMALL |= {word: 10 * n for n, word in enumerate(_TENS.split(), start=2)}
_FIRST = "|".join(_SMALL)
_FURTHER = "|".join([*_SMALL, "hundred", *SCALES])
IN_WORDS = re.compile(
    rf"\b(?:(?:minus|negative) )?(?:{_FIRST})\b"
    rf"(?:(?:[ -]|(?:(?<=hundred)|(?<=thousand)) and )(?:{_FURTHER})\b){{0,20}}+"
    r"(?![ -](?:half|halves|third|quarter|\w+ths?|point|and a)\b|[ -]thirds)",
    re.IGNORECASE,
)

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
_COUNTED = re.compile(rf"([-$\\\d.,/]*\d|\d+ \d+/\d+){_GAP}(?=[A-Za-z/-]{{3}})(?<=\s){_WORDS}\.?")
_ONLY_A_NUMBER = re.compile(r"[-$\\\d.,:/{}]+|\\[dt]?frac[\d{}]+")
_LONGEST = 200
_FEWEST_PLACES, _FEWEST_DIGITS = 6, 4
_FLOAT_DIGITS, _FLOAT_NOISE = 15, Fraction(1, 10**14)
_BASE = re.compile(r"([0-9A-F.]+)_\{?(\d+)\}?")


def plain_number(answer: str) -> Fraction | None:
    """The exact value of `1,234`, `-0.50`, `$3`, `1e3`, `3/4` or `twenty-one`. Otherwise None."""
    bare = _DECORATION.sub("", answer.replace("{,}", ",")).strip().removesuffix(".")
    if IN_WORDS.fullmatch(bare):
        return _from_words(re.findall(r"[a-z]+", bare.lower()))
    if mixed := re.fullmatch(r"(\d{1,9}) (\d{1,9}/[1-9]\d{0,8})", bare):
        return int(mixed[1]) + Fraction(mixed[2])
    match = _PLAIN.fullmatch(_POWER_OF_TEN.sub(r"e\1\2", re.sub(r"^10\^", "1*10^", bare)))
    if match is None:
        return None
    sign, digits, exponent, denominator = match.groups()
    try:
        value = Fraction(sign + digits.replace(",", "")) * Fraction(10) ** int(exponent or 0)
        return value / int(denominator or 1)
    except (ZeroDivisionError, ValueError):  # x/0, or more digits than int() will read
        return None


def is_rounded(short: str, long: Fraction) -> bool:
    """Whether a decimal is a value cut to six places or more, or differs by a float's noise."""
    found = re.fullmatch(r"-?([\d,]*)\.(\d+)", short)
    if not found or (value := plain_number(short)) is None:
        return False
    places, digits = len(found[2]), len((found[1].replace(",", "") + found[2]).lstrip("0"))
    gap, unit = abs(long - value), Fraction(1, 10**places)
    if digits >= _FLOAT_DIGITS and places >= _FEWEST_PLACES and gap <= _FLOAT_NOISE * abs(value):
        return True
    is_cut = 0 < abs(long) - abs(value) < unit and gap < unit
    return places >= _FEWEST_PLACES and digits >= _FEWEST_DIGITS and (2 * gap <= unit or is_cut)


def _from_words(words: list[str]) -> Fraction | None:
    total = group = 0
    for word in words:
        if word in SCALES:
            total, group = total + group * SCALES[word], 0
        elif word == "hundred":
            group *= 100
        elif word in _SMALL:
            if group % (100 if _SMALL[word] >= 10 else 10) or group % 100 == 10:
                return None  # "one two" is counting, and not three
            group += _SMALL[word]
    return Fraction((total + group) * (-1 if words[0] in ("minus", "negative") else 1))


@dataclass(frozen=True)
class Quantity:
    value: str
    unit: str | None = None
    """A measure, `%`, a word such as `million`, `a.m.` or `p.m.`, or a base as in `base 8`."""


def quantity(answer: str) -> Quantity:
    """Splits an answer into its value and its unit, since math-verify throws units away."""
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
