"""Comparing an extracted answer with the gold one: exactly if possible, else by math-verify."""

import re

from pydantic import Field

from driftline.records import Task, Verdict
from driftline.scorers.base import Verifier
from driftline.scorers.math.extraction import Rule, extract, plain_number
from driftline.scorers.math.pool import POOL, WorkerError

_MAX_ANSWER_LENGTH = 1000
_LATEX_WORDS = re.compile(r"\\(?:text\w*|mbox|mathrm)\s*\{[^{}]*\}|\\[A-Za-z]+")
_PROSE = re.compile(r"[A-Za-z]{3,}\s+[A-Za-z]{2,}")


class MathVerifier(Verifier):
    extract: tuple[Rule, ...] = Field(default=("box", "tag", "hashes", "number"), min_length=1)
    timeout: float = Field(default=5.0, gt=0)

    def verify(self, task: Task, reply: str) -> Verdict:
        answer = extract(reply, self.extract)
        if answer is None:
            return Verdict(0.0, "no_answer")
        if len(answer) > _MAX_ANSWER_LENGTH:
            return Verdict(0.0, "no_answer", detail=f"over {_MAX_ANSWER_LENGTH} characters long")
        try:
            return Verdict(float(self._equal(_gold(task), answer)), answer=answer)
        except WorkerError as failure:
            return Verdict(None, failure.status, answer, str(failure))

    def gold_problem(self, task: Task) -> str | None:
        gold = _gold(task)
        if plain_number(gold) is not None:
            return None
        if len(gold) > _MAX_ANSWER_LENGTH or _PROSE.search(_LATEX_WORDS.sub("0", gold)):
            return r"it is prose, with no \boxed{}, <answer> tag or #### to mark the result"
        try:
            readable = POOL.ask("readable", [gold], self.timeout)
        except WorkerError as failure:
            return str(failure)
        return None if readable else "it is neither a number nor LaTeX that math-verify can parse"

    def _equal(self, gold: str, answer: str) -> bool:
        gold_value, value = plain_number(gold), plain_number(answer)
        if gold_value is not None and value is not None:
            return gold_value == value
        return gold == answer or POOL.ask("equal", [gold, answer], self.timeout)


def _gold(task: Task) -> str:
    """The gold answer itself, also where the column holds a whole worked solution."""
    marked = extract(task.answer, ("box", "tag", "hashes"))
    return marked or task.answer.strip().replace("\u2212", "-")
