"""The `exact` verifier: the answer's words against those of the gold answer and its aliases."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

import regex

from driftline.records import Task, Verdict, without_reasoning
from driftline.scorers.base import NO_ANSWER, NO_GOLD, Verifier
from driftline.scorers.columns import column, problem_in
from driftline.scorers.marks import marked_text
from driftline.sources.templates import as_text, unpacked

# A number keeps its sign and inner marks: -5 is not 5, and 3.10 is not 310. Nor is O+ O-.
_WORD = regex.compile(
    r"(?<!\w)(?:-?\.|-)?\d+(?:[.,:/]\d+)*\w*|\w+(?:-(?!\w))?|[<>=+#\u2260\u2264\u2265]"
)
"""Unlike that of `re`, this library's `\\w` takes the vowel marks of Hindi or Thai."""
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
        # A full stop may end the answer, or be part of it, as in "St. Louis".
        readings = {answer, answer if answer == visible else answer.partition(". ")[0]}
        return Verdict(
            max(self._value(one, gold) for one in readings for gold in golds), answer=answer
        )

    def gold_problem(self, task: Task) -> str | None:
        return problem_in(lambda: self._golds(task))

    def columns_read(self, task: Task) -> Any:
        return column(task, "aliases", self.aliases, "aliases")

    def _value(self, answer: str, gold: str) -> float:
        split = words if self.normalise else str.split
        if self.f1:
            return f1(split(answer), split(gold))
        return float(words(answer) == words(gold) if self.normalise else answer == gold)

    def _golds(self, task: Task) -> list[str]:
        golds = [task.answer]
        if isinstance(listed := unpacked(task.answer), list) and all(
            isinstance(a, str) for a in listed
        ):
            golds += listed
        aliases = unpacked(self.columns_read(task))
        golds += map(as_text, aliases if isinstance(aliases, list) else [aliases])
        if not (golds := [gold.strip() for gold in golds if gold.strip()]):
            raise ValueError(NO_GOLD)
        return golds


def words(text: str) -> list[str]:
    """Without letter case, punctuation or English articles."""
    plain = unicodedata.normalize("NFKC", text).casefold().replace("\u2212", "-")
    found = _WORD.findall(_SILENT.sub("", plain))
    # A last "a" is no article, as in "vitamin A".
    return [word for word in found[:-1] if word not in _ARTICLES] + found[-1:] or plain.split()


def f1(given: Sequence[str], gold: Sequence[str]) -> float:
    shared = (Counter(given) & Counter(gold)).total()
    return 2 * shared / (len(given) + len(gold)) if shared else 0.0
