"""The `math` verifier: extracts a reply's final answer and compares it with the gold answer."""

import re
from dataclasses import replace

from pydantic import Field

from driftline.core.records import Task, Verdict
from driftline.scorers.base import NO_ANSWER, NO_GOLD, Verifier
from driftline.scorers.math.comparison import is_a_word, is_evaluated, same
from driftline.scorers.math.extraction import Rule, extract
from driftline.scorers.math.numbers import DIGITS, IN_WORDS, plain_number, quantity
from driftline.scorers.math.pool import POOL, WorkerError

_MAX_ANSWER_LENGTH = 1000
_LATEX_WORDS = re.compile(r"\\(?:text\w*|mbox|mathrm)\s*\{[^{}]*\}|\\[A-Za-z]+")
_PROSE = re.compile(r"[A-Za-z]{3,}\s+[A-Za-z]{2,}")
_PIECE = re.compile(rf"\$+([^$]+)\$|\\[(\[](.+?)\\[)\]]|\d+/\d+|{DIGITS}")
_COMMAND = re.compile(r"\d*\\[A-Za-z]+(?:\{(?:[^{}]|\{[^{}]*\})*\})*")


class MathVerifier(Verifier):
    extract: tuple[Rule, ...] = Field(
        default=("box", "tag", "hashes", "stated", "number"), min_length=1
    )
    strict: bool = False
    timeout: float = Field(default=5.0, gt=0)

    def verify(self, task: Task, reply: str) -> Verdict:
        gold = quantity(_gold(task))
        answer = extract(reply, self.extract, task.prompt, may_be_a_word=is_a_word(gold.value))
        if answer is None:
            return NO_ANSWER
        if len(answer) > _MAX_ANSWER_LENGTH:
            return Verdict(0.0, "no_answer", detail=f"over {_MAX_ANSWER_LENGTH} characters long")
        given = quantity(answer)
        if self.strict and not is_evaluated(given.value, gold.value):
            return Verdict(0.0, answer=answer, detail="it is not in evaluated form")
        try:
            return Verdict(float(same(gold, given, task.prompt, self.timeout)), answer=answer)
        except WorkerError as failure:
            return Verdict(None, failure.status, answer, str(failure))

    def reveals(self, task: Task, text: str) -> bool:
        """Whether any number or formula in the text equals the answer, with either sign."""
        pieces = {match[1] or match[2] or match[0] for match in _PIECE.finditer(text)}
        pieces |= {match[0] for form in (IN_WORDS, _COMMAND) for match in form.finditer(text)}
        signed = {f"-{number}" for piece in pieces if (number := plain_number(piece))}
        marked = (f"<answer>{piece}</answer>" for piece in pieces | signed)
        lenient, gold = MathVerifier(timeout=self.timeout), replace(task, answer=_gold(task))
        return any(Verifier.reveals(lenient, gold, one) for one in (text, *marked))

    def gold_problem(self, task: Task) -> str | None:
        if not (gold := quantity(_gold(task)).value):
            return NO_GOLD
        if plain_number(gold) is not None:
            return None
        if len(gold) > _MAX_ANSWER_LENGTH or _PROSE.search(_LATEX_WORDS.sub("0", gold)):
            return (
                r"it is prose, with no \boxed{}, <answer> tag, #### or 'Answer:' to mark the result"
            )
        try:
            readable = POOL.ask("readable", [gold], self.timeout)
        except WorkerError as failure:
            return str(failure)
        return None if readable else "it is neither a number nor LaTeX that math-verify can parse"


def _gold(task: Task) -> str:
    """The final gold answer, extracted if the column holds a whole worked solution."""
    marked = extract(task.answer, ("box", "tag", "hashes", "stated"))
    return marked or task.answer.strip().replace("\u2212", "-")
