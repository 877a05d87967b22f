"""Splits text into words, whatever its case, spacing and punctuation."""

import unicodedata

import regex

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
"""Thai, Japanese and Chinese, in which each character counts as a word."""
_WORD = regex.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
"""`regex`, since `re` would drop the vowel marks of Hindi, and so make unlike words equal."""
_ONLY_WORDS = {code: " " for code in range(128) if not chr(code).isalnum()}


def words_of(text: str) -> list[str]:
    if text.isascii():  # the same result, several times quicker
        return text.lower().translate(_ONLY_WORDS).split()
    return list(_WORD.findall(unicodedata.normalize("NFKC", text).casefold()))
