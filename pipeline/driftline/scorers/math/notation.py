"""Rewrites maths as it is typed in plain text, such as `6*sqrt(3)` or `2π²`, as LaTeX."""

import re
import unicodedata

_SYMBOLS = str.maketrans(
    {
        "\u2212": "-",
        "\u2044": "/",
        "π": r"\pi",
        "∞": r"\infty",
        "\u222a": r"\cup ",
        "±": r"\pm ",
    }
)
_SUPERSCRIPT = re.compile("⁻?[⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_FRACTION = re.compile(r"(?:(\d) ?)?([¼-¾⅐-⅞])")
# A pattern that starts by looking behind is tried at every character, so ours look behind later.
_PI = re.compile(r"pi(?<![\\A-Za-z]pi)(?![A-Za-z])")
_BRACKETED = r"\((?P<inside>(?:[^()\n]|\([^()\n]{0,80}+\)){1,80}+)\)"
_ROOT = re.compile(
    r"(?P<root>\\?(?<![A-Za-z])(?:sqrt|cbrt)|\\sqrt|(?<=\b[a-z])sqrt|[√∛]) ?"
    rf"(?:{_BRACKETED}|(?P<bare>\d++(?:\.\d++)?|[a-z]\b)|(?=\{{))"
)
_POWER = re.compile(rf"\^{_BRACKETED}")
_STARS = re.compile(
    r"\*\*(?:(?<=[\d)]..)|(?<=(?<![A-Za-z])[a-z]..))(?=[\d(])(?![^*\n]{1,40}\*\*(?![\d(]))"
)
_NOT_A_LABEL = "".join(f"(?<!{word} )" for word in ("day", "week", "year", "step", "page"))
_SPACED_GROUPS = re.compile(
    rf"(?=[1-9])(?i:{_NOT_A_LABEL})"
    r"(?<![\d.,/^])\d{1,3}(?:[ \u00a0\u2009\u202f]\d{3}(?![\d/]))+"
)
_DEEPEST = 3
_NESTING = ("sqrt", "cbrt", "√", "∛", "^(")
"""Most replies have none of these, and looking for them is far quicker than the patterns."""


def as_latex(text: str) -> str:
    """Prose, and what is LaTeX already, stay as they are."""
    if not text.isascii():
        text = _FRACTION.sub(_written_out, _SUPERSCRIPT.sub(_raised, text))
    text = re.sub(r"π(?=[A-Za-z])", "π*", _PI.sub("π", text)).translate(_SYMBOLS)
    text = _SPACED_GROUPS.sub(lambda number: ",".join(number[0].split()), text)
    text = _STARS.sub("^", text)
    for _ in range(_DEEPEST if any(sign in text for sign in _NESTING) else 0):
        text = _POWER.sub(r"^{\g<inside>}", _ROOT.sub(_root, text))
    return text


def _raised(superscript: re.Match[str]) -> str:
    return f"^{{{unicodedata.normalize('NFKC', superscript[0])}}}"


def _written_out(fraction: re.Match[str]) -> str:
    return " ".join(filter(None, (fraction[1], unicodedata.normalize("NFKC", fraction[2]))))


def _root(found: re.Match[str]) -> str:
    command = r"\sqrt[3]" if found["root"].endswith(("cbrt", "∛")) else r"\sqrt"
    if (
        found["root"] == r"\sqrt" and found["bare"]
    ):  # LaTeX, in which \sqrt12 is twice the root of 1
        return found[0]
    inside = found["inside"] or found["bare"]
    return f"{command}{{{inside}}}" if inside else command
