"""Comparing an extracted answer with the gold one: exactly if possible, else by math-verify."""

import math
import re
from itertools import pairwise
from string import ascii_lowercase

from pydantic import Field

from driftline.records import Task, Verdict
from driftline.scorers.base import NO_ANSWER, NO_GOLD, Verifier
from driftline.scorers.marks import without_text_commands
from driftline.scorers.math.extraction import Rule, extract
from driftline.scorers.math.numbers import SCALES, plain_number
from driftline.scorers.math.pool import POOL, WorkerError
from driftline.scorers.math.units import Quantity, quantity

_MAX_ANSWER_LENGTH = 1000
_LATEX_WORDS = re.compile(r"\\(?:text\w*|mbox|mathrm)\s*\{[^{}]*\}|\\[A-Za-z]+")
_PROSE = re.compile(r"[A-Za-z]{3,}\s+[A-Za-z]{2,}")
_LAYOUT = re.compile(r"\\(?:left|right)\b|\\[!,; ]|\$|(?<!\w)\s+|\s+(?!\w)")
_FACTORS = {"%": "0.01", **{scale: str(factor) for scale, factor in SCALES.items()}}
_NAMES_A_VALUE = re.compile(
    r"(?<![\\A-Za-z])[A-Za-z]|[,;]|\\(?:alpha|beta|gamma|theta|lambda|angle)"
)
_CLOCK = re.compile(r"0?(\d{1,2}:\d\d)")
_FRACTION = re.compile(r"\\frac\{(-?\d+)\}\{(\d+)\}|\\frac(\d)(\d)|(\d+)/(\d+)")
_OPERATION = re.compile(
    r"(?<=[\w)}\]!])[-+]|(?<!\\)[*/!\u00d7\u00f7]|\^(?!\{?\\circ)|(?<=[\d)])\("
    r"|\\(?:cdot|times|div|frac|sqrt|d?binom|sum|prod|int|log|ln|sin|cos|tan|lfloor|lceil)(?![a-z])"
)


class MathVerifier(Verifier):
    extract: tuple[Rule, ...] = Field(
        default=("box", "tag", "hashes", "stated", "number"), min_length=1
    )
    strict: bool = False
    timeout: float = Field(default=5.0, gt=0)

    def verify(self, task: Task, reply: str) -> Verdict:
        answer = extract(reply, self.extract, task.prompt)
        if answer is None:
            return NO_ANSWER
        if len(answer) > _MAX_ANSWER_LENGTH:
            return Verdict(0.0, "no_answer", detail=f"over {_MAX_ANSWER_LENGTH} characters long")
        gold, given = quantity(_gold(task)), quantity(answer)
        if self.strict and not _is_evaluated(given.value, gold.value):
            return Verdict(0.0, answer=answer, detail="it is not in evaluated form")
        try:
            return Verdict(float(self._same(gold, given, task.prompt)), answer=answer)
        except WorkerError as failure:
            return Verdict(None, failure.status, answer, str(failure))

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

    def _same(self, gold: Quantity, given: Quantity, question: str) -> bool:
        """A measure may be left out. A factor may be only where the question asks for it."""
        if gold.unit and given.unit and gold.unit != given.unit:
            is_scaled = gold.unit in _FACTORS or given.unit in _FACTORS
            return is_scaled and self._equal(_scaled(gold), _scaled(given))
        unit = gold.unit or given.unit
        if gold.unit == given.unit or unit not in _FACTORS:
            return self._equal(gold.value, given.value)
        word = r"percent|per cent|%(?![^?]*[.?]\s[^?]*\?)" if unit == "%" else unit
        is_understood = gold.unit == "%" or re.search(word, question, re.IGNORECASE)
        if is_understood and self._equal(gold.value, given.value):
            return True
        return self._equal(_scaled(gold), _scaled(given))

    def _equal(self, gold: str, answer: str) -> bool:
        if (bare_gold := _bare(gold)) == (bare := _bare(answer)):
            return True
        gold_value, value = plain_number(bare_gold), plain_number(bare)
        if gold_value is not None and value is not None:
            return gold_value == value
        if times := _CLOCK.fullmatch(bare_gold):  # math-verify would divide
            return bare.removeprefix("0") == times[1] or f"{bare}:00" == times[1]
        if _is_a_word(bare_gold):  # math-verify would multiply its letters
            return bare_gold.casefold() == bare.casefold()
        return self._holds(answer) and POOL.ask("equal", [gold, answer], self.timeout)

    def _holds(self, answer: str) -> bool:
        """math-verify reads only the last side of `17 = 18`."""
        sides = re.split(r"(?<![<>!])=", answer)
        return all(
            self._equal(left, right)
            for left, right in pairwise(sides)
            if not _NAMES_A_VALUE.search(f"{left} {right}".replace("{,}", ""))
        )


def _gold(task: Task) -> str:
    """The gold answer itself, also where the column holds a whole worked solution."""
    marked = extract(task.answer, ("box", "tag", "hashes", "stated"))
    return marked or task.answer.strip().replace("\u2212", "-")


def _bare(answer: str) -> str:
    """Without what only changes how it looks."""
    text = without_text_commands(answer).replace(r"\$", "").strip()
    return re.sub(r"\\[dt]frac", r"\\frac", _LAYOUT.sub("", text)).removesuffix(".")


def _scaled(amount: Quantity) -> str:
    if (factor := _FACTORS.get(amount.unit or "")) is None:
        return amount.value
    value, by = plain_number(amount.value), plain_number(factor)
    return rf"({amount.value}) \cdot {factor}" if value is None or by is None else str(value * by)


def _is_a_word(text: str) -> bool:
    """Not a run of variables, such as `xyz` or `abc`."""
    letters = text.lower()
    is_run = "".join(sorted(letters)) in ascii_lowercase
    return bool(re.fullmatch(r"(?=.*[aeiou])[a-z]{3,}", letters)) and not is_run


def _is_evaluated(answer: str, gold: str) -> bool:
    """No more operations than the gold answer has, apart from fractions in their lowest terms."""

    def operations(text: str) -> int:
        return len(_OPERATION.findall(_FRACTION.sub(reduced, _bare(text).rpartition("=")[2])))

    def reduced(fraction: re.Match[str]) -> str:
        top, bottom = (int(part) for part in fraction.groups() if part)
        return "0" if math.gcd(top, bottom) == 1 and bottom > 1 else fraction[0]

    return operations(re.sub(r"(?<=\d)[eE][-+]", "e", answer)) <= operations(gold)
