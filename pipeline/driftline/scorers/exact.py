"""The `exact` verifier: the answer's words against those of the gold answer and its aliases."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

from driftline.records import Task, Verdict, without_reasoning
from driftline.scorers.base import NO_ANSWER, NO_GOLD, Verifier, column, problem_in
from driftline.scorers.marks import marked_text
from driftline.sources.templates import as_text, unpacked

# A number keeps its sign and inner marks: -5 is not 5, and 3.10 is not 310. C++ is not C.
_WORD = re.compile(r"(?<!\w)(?:-?\.|-)?\d+(?:[.,:/]\d+)*(?!\w)|\w+(?:\+\+|#)?")
_SILENT = re.compile(r"['\u2019]|(?<=\b[^\W\d])\.|(?<=\d),(?=\d{3}(?!\d))")
_ARTICLES = ("a", "an", "the")


class Exact(Verifier):
    aliases: str | None = None
    f1: bool = False
    normalise: bool = True

    def verify(self, task: Task, reply: str) -> Verdict:
        visible = without_reasoning(reply).strip()
        if not visible:
            return NO_ANSWER
        golds = self._golds(task)
        answer = visible if visible in golds else marked_text(visible) or visible
        split = words if self.normalise else str.split
        given = split(answer)
        if self.f1:
            return Verdict(max(f1(given, split(gold)) for gold in golds), answer=answer)
        is_right = given in map(words, golds) if self.normalise else answer in golds
        return Verdict(float(is_right), answer=answer)

    def gold_problem(self, task: Task) -> str | None:
        return problem_in(lambda: self._golds(task))

    def columns_read(self, task: Task) -> Any:
        return column(task, "aliases", self.aliases, "aliases")

    def _golds(self, task: Task) -> list[str]:
        golds = [task.answer]
        for given in map(unpacked, (task.answer, self.columns_read(task))):
            golds += map(as_text, given if isinstance(given, list) else [given])
        if not (golds := [gold.strip() for gold in golds if gold.strip()]):
            raise ValueError(NO_GOLD)
        return golds


def words(text: str) -> list[str]:
    """Without letter case, punctuation or English articles, unless nothing else is left."""
    plain = unicodedata.normalize("NFKC", text).casefold().replace("\u2212", "-")
    found = _WORD.findall(_SILENT.sub("", plain))
    return [word for word in found if word not in _ARTICLES] or found or plain.split()


def f1(given: Sequence[str], gold: Sequence[str]) -> float:
    shared = (Counter(given) & Counter(gold)).total()
    return 2 * shared / (len(given) + len(gold)) if shared else 0.0
