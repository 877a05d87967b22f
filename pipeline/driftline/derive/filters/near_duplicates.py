"""Finds texts that are nearly the same, by MinHash and banded hashing (Broder 1997)."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from driftline.derive.filters.words import words_of
from driftline.derive.statistics import ngrams

PERMUTATIONS = 128
Signatures = NDArray[np.uint16]
"""[text, permutation]. Two 16-bit hashes agree by chance too seldom to matter."""
_SHINGLE = 3
_OPERATOR = re.compile(r"[-+*/<>=^]")
"""These count as words, since 12 + 3 is not 12 - 3."""
_FEW_TEXTS, _BOILERPLATE_SHARE = 10, 0.9
_COMPARED_AT_ONCE = 2**16


def shingles_of(text: str) -> set[str]:
    words = words_of(_OPERATOR.sub(lambda sign: f" op{ord(sign[0])} ", text))
    return set(map(" ".join, ngrams(words, min(_SHINGLE, len(words)))))


def boilerplate(texts: Collection[str]) -> set[str]:
    """The shingles that nearly all texts have, such as a template's. They would make all alike."""
    counts = Counter(chain.from_iterable(map(shingles_of, texts)))
    least = max(_FEW_TEXTS, _BOILERPLATE_SHARE * len(texts))
    return {shingle for shingle, count in counts.items() if count >= least}


def signatures_of(shingles: Iterable[Collection[str]]) -> Signatures:
    from rensa import RMinHash

    hashes = RMinHash.digests_from_token_sets(list(map(list, shingles)), PERMUTATIONS, 0)
    return np.array(hashes, np.uint64).reshape(-1, PERMUTATIONS).astype(np.uint16)


def near_duplicates(
    signatures: Signatures, kinds: NDArray[np.uint64], order: NDArray[np.intp], threshold: float
) -> NDArray[np.bool_]:
    """Marks each text that resembles one of the same kind that comes before it in `order`.

    Texts that agree in a band are compared with the band's first and with the one before them,
    and not with all, so that many copies of one text take linear time.
    """
    found, width = np.zeros(len(signatures), np.bool_), 8 if threshold >= 0.85 else 4
    for start in range(0, PERMUTATIONS, width):
        keys = kinds[order]
        for column in signatures[order, start : start + width].T:
            keys = keys * np.uint64(0x9E3779B97F4A7C15) + column
        by_key = np.argsort(keys, kind="stable")
        texts, keys = order[by_key], keys[by_key]
        places = np.flatnonzero(keys[1:] == keys[:-1]) + 1
        for others in (np.searchsorted(keys, keys[places]), places - 1):
            is_open = ~found[texts[places]]
            _mark(found, signatures, texts[places[is_open]], texts[others[is_open]], threshold)
    return found


def _mark(
    found: NDArray[np.bool_],
    signatures: Signatures,
    later: NDArray[np.intp],
    earlier: NDArray[np.intp],
    threshold: float,
) -> None:
    for start in range(0, len(later), _COMPARED_AT_ONCE):
        some = slice(start, start + _COMPARED_AT_ONCE)
        similarity = (signatures[later[some]] == signatures[earlier[some]]).mean(axis=1)
        found[later[some][similarity >= threshold]] = True
