"""Text as a list of words, in which answers are compared."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import regex

# A number keeps its sign and inner marks: -5 is not 5, and 3.10 is not 310. Nor is O+ O-.
_WORD = regex.compile(
    r"(?<!\w)(?:-?\.|-)?\d+(?:[.,:/]\d+)*\w*|\w+(?:-(?!\w))?|[<>=+#\u2260\u2264\u2265]"
)
"""Unlike that of `re`, this library's `\\w` takes the vowel marks of Hindi or Thai."""
_SILENT = re.compile(r"['\u2019]|(?<=\b[^\W\d])\.|(?<=\d),(?=\d{3}(?!\d))")
_ARTICLES = ("a", "an", "the")
_POSSESSIVE = re.compile(r"['\u2019]s\b")
_WITHOUT_SPACES = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}]")


def words(text: str) -> list[str]:
    """Without letter case, punctuation or English articles."""
    plain = unicodedata.normalize("NFKC", text).casefold().replace("\u2212", "-")
    found = _WORD.findall(_SILENT.sub("", plain))
    # A last "a" is no article, as in "vitamin A".
    return [word for word in found[:-1] if word not in _ARTICLES] + found[-1:] or plain.split()


def f1(given: Sequence[str], gold: Sequence[str]) -> float:
    shared = (Counter(given) & Counter(gold)).total()
    return 2 * shared / (len(given) + len(gold)) if shared else 0.0


def mentions(text: str, answer: str) -> bool:
    """As whole words. A lone capital, such as the option A, counts only as it is written."""
    if len(answer) == 1 and answer.isupper():
        return bool(re.search(rf"\b{answer}\b", text))
    if _WITHOUT_SPACES.search(answer):
        return answer in text
    said, wanted = (words(_POSSESSIVE.sub("", one)) for one in (text, answer))
    starts = range(len(said) - len(wanted) + 1)
    return bool(wanted) and any(said[start : start + len(wanted)] == wanted for start in starts)
