"""Cog-DRIFT: a task that is never solved is asked again with choices, or with part of its answer.

The answer and the verifier stay. Of the three forms, the hardest with a success is kept.
"""

import math
import random
import re
from collections.abc import Iterator, Sequence

from driftline.core.records import Task, Turn, Verdict
from driftline.methods.variants import TaskTransform, Trial, Variant
from driftline.scorers.base import Scorer, Verifier, judge
from driftline.scorers.judges.asking import Reply
from driftline.scorers.judges.writer import quoted
from driftline.scorers.marks import marked_text

_CHOICES = (4, 10)
_INSTRUCTIONS = (
    "Write a numbered list of 12 wrong answers of the same kind, all different, which are close to "
    "the right one. Give only the values."
)
_BULLET = re.compile(r"^\s*(?:[-*\u2022]|\d{1,2}[.)]|[A-L][.)])\s+")
_LONGEST = 60
_ROOM = 12
"""How many characters a choice may have beyond twice those of the right one."""


class CogDrift(TaskTransform):
    def problems(self, outcome: Scorer) -> Iterator[str]:
        if not isinstance(outcome, Verifier):
            yield "it checks each choice against the gold answer. Name a verifier in weigh.scorer"

    def needs_variants(self, trial: Trial) -> bool:
        return trial.failures > 0 and not trial.successes

    def prompt(self, task: Task, trial: Trial) -> str:
        given = f"The right answer to the question {quoted(task.prompt)} is {quoted(task.answer)}."
        return f"{given}\n\n{_INSTRUCTIONS}"

    def variants(self, task: Task, reply: Reply, outcome: Scorer) -> Iterator[Variant]:
        """From the easiest to the hardest."""
        assert isinstance(outcome, Verifier)
        gold, chance = _as_a_choice(outcome, task), random.Random(task.task_id)
        if gold is None:
            yield Variant("all", problem="answer_cannot_be_shown")
            return
        wrong = _distractors(outcome, task, reply, gold)
        for count in _CHOICES:
            choices = [gold, *wrong[: count - 1]]
            chance.shuffle(choices)
            listed = "".join(f"\n- {choice}" for choice in choices)
            prompt = f"{task.prompt}\n\nThe answer is one of these:{listed}"
            problem = "too_few_choices" if len(choices) < count else None
            yield Variant(f"{count}-choices", prompt, problem)
        form = cloze(gold, chance)
        prompt = f"{task.prompt}\n\nThe answer has the form {form}, where each _ is a digit."
        yield Variant("cloze", prompt, None if form else "too_few_digits")

    def drop_reasons(self, original: Trial, variants: Sequence[Trial]) -> list[str | None]:
        hardest = max((place for place, one in enumerate(variants) if one.successes), default=None)
        return [
            None if place == hardest else "easier_than_needed" if one.successes else "never_solved"
            for place, one in enumerate(variants)
        ]


def cloze(answer: str, chance: random.Random) -> str | None:
    """Hides 50 to 80% of the digits, which leaves at least one. None with fewer than two."""
    digits = [place for place, character in enumerate(answer) if character.isdecimal()]
    if len(digits) < 2:
        return None
    count = chance.randint(math.ceil(len(digits) / 2), len(digits) * 4 // 5)
    hidden = set(chance.sample(digits, count))
    return "".join("_" if place in hidden else character for place, character in enumerate(answer))


def _as_a_choice(verifier: Verifier, task: Task) -> str | None:
    """The gold answer as it is written, or where that is a whole solution, as it is read."""
    is_bare = "\n" not in task.answer and len(task.answer) <= _LONGEST
    forms = marked_text(task.answer), is_bare and task.answer, verifier.gold_reading(task)
    return next(
        (one for one in forms if one and verifier.passes(_verdict(verifier, task, one))), None
    )


def _distractors(verifier: Verifier, task: Task, reply: Reply, gold: str) -> list[str]:
    """The writer's lines that the verifier reads as distinct wrong answers."""

    def looks_like_gold(text: str) -> bool:
        """The verifier would also read a number out of talk, such as "wrong answer 1"."""
        has_new_letters = any(map(str.isalpha, text)) and not any(map(str.isalpha, gold))
        return 0 < len(text) <= 2 * len(gold) + _ROOM and not has_new_letters

    lines = reply.text.splitlines()[: -1 if reply.is_cut_off else None]
    found: dict[str | None, str] = {}
    for text in (_BULLET.sub("", line).strip() for line in lines):
        verdict = _verdict(verifier, task, text) if looks_like_gold(text) else None
        if verdict and verdict.status == "ok" and not verifier.passes(verdict):
            found.setdefault(verdict.answer, text)
    return list(found.values())


def _verdict(verifier: Verifier, task: Task, text: str) -> Verdict:
    return judge(verifier, task, Turn.unsampled(text))
