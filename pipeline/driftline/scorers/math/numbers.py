"""Parses plain numbers, in digits or in English words, into exact fractions."""

import re
from fractions import Fraction

DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}

_PLAIN = re.compile(rf"([-+]?)({DIGITS})(?:[eE]([-+]?\d{{1,3}})|/(\d+))?", re.ASCII)
_POWER_OF_TEN = re.compile(r" ?(?:\\times|\\cdot) ?10\^(?:\{(-?\d{1,3})\}|(\d))$")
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


def plain_number(answer: str) -> Fraction | None:
    """The exact value of `1,234`, `-0.50`, `$3`, `1e3`, `3/4` or `twenty-one`. Otherwise None."""
    bare = _DECORATION.sub("", answer.replace("{,}", ",")).strip().removesuffix(".")
    if IN_WORDS.fullmatch(bare):
        return _from_words(re.findall(r"[a-z]+", bare.lower()))
    if mixed := re.fullmatch(r"(\d{1,9}) (\d{1,9}/[1-9]\d{0,8})", bare):
        return int(mixed[1]) + Fraction(mixed[2])
    match = _PLAIN.fullmatch(_POWER_OF_TEN.sub(r"e\1\2", bare))
    if match is None:
        return None
    sign, digits, exponent, denominator = match.groups()
    try:
        value = Fraction(sign + digits.replace(",", "")) * Fraction(10) ** int(exponent or 0)
        return value / int(denominator or 1)
    except (ZeroDivisionError, ValueError):  # x/0, or more digits than int() will read
        return None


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
