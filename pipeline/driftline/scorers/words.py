"""Normalises text into lists of words, for comparing answers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import regex

from driftline.derive.statistics import ngrams

# A number keeps its sign and inner marks: -5 is not 5, and 3.10 is not 310. O+ and O- differ.
_WORD = regex.compile(
    r"(?<!\w)(?:-?\.|-)?\d+(?:[.,:/]\d+)*\w*|\w+(?:-(?!\w))?|[<>=+#\u2260\u2264\u2265]"
)
"""`regex`, since the `\\w` of `re` leaves out the vowel marks of Hindi or Thai."""
_IGNORED = re.compile(r"['\u2019]|(?<=\b[^\W\d])\.|(?<=\d),(?=\d{3}(?!\d))")
_ARTICLES = ("a", "an", "the")
_POSSESSIVE = re.compile(r"['\u2019]s\b")
_WITHOUT_SPACES = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}]")


def words(text: str) -> list[str]:
    """Splits text into words, without letter case, punctuation or English articles."""
    plain = unicodedata.normalize("NFKC", text).casefold().replace("\u2212", "-")
    found = _WORD.findall(_IGNORED.sub("", plain))
    # A last "a" is no article, as in "vitamin A".
    return [word for word in found[:-1] if word not in _ARTICLES] + found[-1:] or plain.split()


def f1(given: Sequence[str], gold: Sequence[str]) -> float:
    shared = (Counter(given) & Counter(gold)).total()
    return 2 * shared / (len(given) + len(gold)) if shared else 0.0


def mentions(text: str, answer: str) -> bool:
    """Whether text has the answer as whole words. A lone capital, like option A, keeps its case."""
    if len(answer) == 1 and answer.isupper():
        return bool(re.search(rf"\b{answer}\b", text))
    if _WITHOUT_SPACES.search(answer):
        return answer in text
    said, wanted = (words(_POSSESSIVE.sub("", one)) for one in (text, answer))
    return bool(wanted) and tuple(wanted) in ngrams(said, len(wanted))
