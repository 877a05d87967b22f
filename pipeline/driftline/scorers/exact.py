"""The `exact` verifier: exact match or word-level F1, against the gold answer and its aliases."""

from dataclasses import replace
from typing import Any

from driftline.core.records import Task, Verdict, without_reasoning
from driftline.scorers.base import NO_ANSWER, NO_GOLD, Verifier
from driftline.scorers.columns import column
from driftline.scorers.marks import marked_text
from driftline.scorers.words import f1, mentions, words
from driftline.sources.joining import PARTS
from driftline.sources.templates import as_text, parse_cell


class Exact(Verifier):
    aliases: str | None = None
    f1: bool = False
    normalise: bool = True

    def verify(self, task: Task, reply: str) -> Verdict:
        visible = without_reasoning(reply).strip()
        if not visible:
            return NO_ANSWER
        golds = self._read_gold(task)
        answer = visible if visible in golds else marked_text(visible) or visible
        # A full stop may end the answer, or be part of it, as in "St. Louis".
        readings = {answer, answer if answer == visible else answer.partition(". ")[0]}
        best = max(self._value(reading, gold) for reading in readings for gold in golds)
        return Verdict(best, answer=answer)

    def reveals(self, task: Task, text: str) -> bool:
        is_mentioned = any(mentions(text, gold) for gold in self._read_gold(task))
        return is_mentioned or super().reveals(task, text)

    def columns_read(self, task: Task) -> Any:
        return column(task, "aliases", self.aliases, "aliases")

    def _value(self, answer: str, gold: str) -> float:
        split = words if self.normalise else str.split
        if self.f1:
            return f1(split(answer), split(gold))
        return float(words(answer) == words(gold) if self.normalise else answer == gold)

    def _read_gold(self, task: Task) -> list[str]:
        golds = gold_forms(task, self.columns_read(task))
        return list(dict.fromkeys(filter(None, [task.answer.strip(), *golds])))


class ExactParts(Exact):
    """For joined questions: the share of the answers, split at semicolons, that match in order."""

    def verify(self, task: Task, reply: str) -> Verdict:
        visible = without_reasoning(reply).strip()
        if not (answer := marked_text(visible) or visible):
            return NO_ANSWER
        golds = self._read_parts(task)
        values = [
            max(self._value(given.strip(), gold) for gold in own)
            for given, own in zip(answer.split(";"), golds, strict=False)
        ]
        # More answers than questions would be a way to guess twice.
        return Verdict(
            sum(values) / max(len(golds), answer.rstrip("; ").count(";") + 1), answer=answer
        )

    def columns_read(self, task: Task) -> Any:
        return task.columns.get(PARTS)

    def _read_gold(self, task: Task) -> list[str]:
        return [gold for own in self._read_parts(task) for gold in own]

    def _read_parts(self, task: Task) -> list[list[str]]:
        parts = self.columns_read(task) or [
            {"answer": a, "columns": {}} for a in task.answer.split(";")
        ]
        alone = (replace(task, **part) for part in parts)
        return [gold_forms(one, Exact.columns_read(self, one)) for one in alone]


def gold_forms(task: Task, aliases: Any) -> list[str]:
    """All accepted answers: the gold answer (each entry, if it is a list), then the aliases."""
    listed, aliases = parse_cell(task.answer), parse_cell(aliases)
    is_a_list = listed and isinstance(listed, list) and all(isinstance(a, str) for a in listed)
    golds = [*listed] if is_a_list else [task.answer]
    golds += map(as_text, aliases if isinstance(aliases, list) else [aliases])
    if not (golds := [gold.strip() for gold in golds if gold.strip()]):
        raise ValueError(NO_GOLD)
    return golds
