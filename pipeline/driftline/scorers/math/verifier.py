"""The `math` verifier: extracts a reply's final answer and compares it with the gold answer."""

import re
from dataclasses import replace
from typing import ClassVar

from pydantic import Field

from driftline.core.pool import WorkerError
from driftline.core.records import Task, Verdict, without_reasoning
from driftline.scorers.base import NO_ANSWER, NO_GOLD, Verifier
from driftline.scorers.choice import picked
from driftline.scorers.marks import without_text_commands
from driftline.scorers.math.comparison import is_evaluated, same
from driftline.scorers.math.extraction import Rule, extract
from driftline.scorers.math.gold import read_gold
from driftline.scorers.math.numbers import DIGITS, IN_WORDS, plain_number, quantity
from driftline.scorers.math.pool import POOL

_MAX_ANSWER_LENGTH = 1000
_LATEX_WORDS = re.compile(r"\\(?:text\w*|mbox|mathrm)\s*\{[^{}]*\}|\\[A-Za-z]+")
_PROSE = re.compile(r"[A-Za-z]{3,}\s+[A-Za-z]{2,}")
_PIECE = re.compile(rf"\$+([^$]+)\$|\\[(\[](.+?)\\[)\]]|\d+/\d+|{DIGITS}")
_COMMAND = re.compile(r"\d*\\[A-Za-z]+(?:\{(?:[^{}]|\{[^{}]*\})*\})*")


class MathVerifier(Verifier):
    verdicts_version: ClassVar[int] = 2

    extract: tuple[Rule, ...] = Field(
        default=("box", "tag", "hashes", "stated", "number"), min_length=1
    )
    strict: bool = False
    timeout: float = Field(default=5.0, gt=0)

    def verify(self, task: Task, reply: str) -> Verdict:
        wanted = read_gold(task.answer)
        gold, answer = wanted.amount, extract(reply, self.extract, task.prompt, wanted.shape)
        if wanted.letter and (letter := self._letter(reply, answer)):
            return Verdict(float(letter == wanted.letter), answer=letter)
        if answer is None:
            return NO_ANSWER
        if len(answer) > _MAX_ANSWER_LENGTH:
            return Verdict(0.0, "no_answer", detail=f"over {_MAX_ANSWER_LENGTH} characters long")
        given = quantity(wanted.without_label(answer))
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
        lenient, gold = (
            MathVerifier(timeout=self.timeout),
            replace(task, answer=str(read_gold(task.answer))),
        )
        return any(Verifier.reveals(lenient, gold, one) for one in (text, *marked))

    def gold_reading(self, task: Task) -> str:
        gold = read_gold(task.answer)
        if gold.shape in ("number", "word") or gold.letter:
            return str(gold)
        read = POOL.ask("reading", [gold.amount.value], self.timeout)
        return " ".join(filter(None, (read, gold.amount.unit)))

    def gold_problem(self, task: Task) -> str | None:
        gold = read_gold(task.answer)
        if not (value := gold.amount.value):
            return NO_GOLD
        if plain_number(value) is not None:
            return None
        if len(value) > _MAX_ANSWER_LENGTH or _PROSE.search(_LATEX_WORDS.sub("0", value)):
            return (
                r"it is prose, with no \boxed{}, <answer> tag, #### or 'Answer:' to mark the result"
            )
        try:
            if not POOL.ask("reading", [value], self.timeout):
                return "it is neither a number nor LaTeX that math-verify can parse"
        except WorkerError as failure:
            return str(failure)
        own = MathVerifier(timeout=self.timeout).verify(task, rf"\boxed{{{value}}}")
        return None if own.value else f"a reply of {value!r} would be rejected"

    def _letter(self, reply: str, answer: str | None) -> str | None:
        """The option that the reply picks. Where only marks count, that of the marked answer."""
        if answer and re.search(r"\b[A-Z] ?[-+*/] ?[A-Z]\b", answer):
            return None  # a formula
        said = without_reasoning(reply) if "number" in self.extract else answer or ""
        return picked(without_text_commands(said).strip(), [])
