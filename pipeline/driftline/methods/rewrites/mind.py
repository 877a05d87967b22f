"""A reading of MinD: a long chain of thought becomes turns, up to the first right answer.

It is split where it starts over, and a writer reads off the answer that each part reaches. So the
words stay those of the original, and a small writer will do.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from pydantic import Field

from driftline.core.records import THINK, THINK_END, Trajectory, Turn
from driftline.methods.rewrites import Original, Rewriter, Workbench
from driftline.models.conversation import Conversation
from driftline.rollouts.tokenizing import tokenize_dialogue
from driftline.scorers.base import Scorer, Verifier, judge
from driftline.scorers.cases import Case
from driftline.scorers.judges.asking import Reply
from driftline.scorers.judges.writer import Writer, quoted
from driftline.scorers.marks import marked_text
from driftline.scorers.words import mentions

_QUESTION = (
    "What is the last result that it arrives at, right or wrong? Reply with one line: 'Answer: ' "
    "and that result."
)


class Mind(Rewriter):
    writer: Writer
    breaks: tuple[str, ...] = Field(
        default=("Wait", "But wait", "Alternatively", "Actually", "Let me check", "Let me verify"),
        min_length=1,
    )
    feedback: str = Field(default="That is not correct. Try again.", min_length=1)

    def problems(self, outcome: Scorer, metric: Scorer) -> Iterator[str]:
        if not isinstance(metric, Verifier):
            yield "it verifies each attempt's answer. Name a verifier in evaluate.metric"

    def rewrite(self, originals: Sequence[Original], bench: Workbench) -> list[Trajectory | str]:
        assert bench.write
        units = [self._units(one.case) for one in originals]
        replies = iter(bench.write([_prompt(unit) for own in units for unit in own]))
        return [
            self._as_turns(one.case, own, list(islice(replies, len(own))), bench)
            for one, own in zip(originals, units, strict=True)
        ]

    def _units(self, case: Case) -> list[str]:
        """The reasoning's parts. A new one begins at a sentence that opens with a break."""
        first, *later = case.trajectory.turns
        text = "" if later else first.reply.replace(THINK, "").replace(THINK_END, "\n")
        starts = "|".join(map(re.escape, self.breaks))
        parts = re.split(rf"(?<=[.!?\n])\s*(?=(?:{starts})(?!\w))", text)
        return list(filter(None, map(str.strip, parts)))

    def _as_turns(
        self, case: Case, units: Sequence[str], replies: Sequence[Reply | None], bench: Workbench
    ) -> Trajectory | str:
        verifier, (original, *later) = bench.metric, case.trajectory.turns
        assert isinstance(verifier, Verifier)
        if later or None in replies:
            return "several_turns" if later else "writer_failed"
        attempts = _attempts(units, [reply.text for reply in replies if reply])
        start, end = (THINK, THINK_END) if THINK_END in original.reply else ("", "\n")
        texts = (f"{start}{reasoning}{end}Answer: {answer}" for reasoning, answer in attempts)
        turns = [Turn.unsampled(text, number) for number, text in enumerate(texts, start=1)]
        first, *verdicts = (judge(verifier, case.task, turn) for turn in (original, *turns))
        passes = list(map(verifier.passes, verdicts))
        if any(verdict.value is None for verdict in (first, *verdicts)):
            return "failed_score"
        if not any(passes):
            return "no_right_attempt"
        if verdicts[-1].answer != first.answer and not (passes[-1] and verifier.passes(first)):
            return "answer_changed"
        return self._dialogue(case, turns[: passes.index(True) + 1], bench)

    def _dialogue(self, case: Case, turns: Sequence[Turn], bench: Workbench) -> Trajectory:
        said = case.log.messages if case.log else case.trajectory.messages
        conversation = Conversation(bench.chat, said[: case.places[0]], case.tools or bench.tools)
        feedback = {"role": "user", "content": self.feedback}
        messages = [m for t in turns for m in ({"role": "assistant", "content": t.text}, feedback)]
        by_place = {2 * place: turn for place, turn in enumerate(turns)}
        tokenized = tokenize_dialogue(conversation, messages[:-1], by_place)
        return replace(case.trajectory, messages=conversation.messages, turns=tokenized)


def _attempts(units: Sequence[str], replies: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each attempt's reasoning and answer. A unit that does not state its answer joins the next."""
    waiting: list[str] = []
    for unit, reply in zip(units, replies, strict=True):
        waiting.append(unit)
        answer = (marked_text(reply) or reply).removesuffix(".")
        if mentions(unit, answer):
            yield "\n".join(waiting), answer
            waiting.clear()


def _prompt(unit: str) -> str:
    """Without the problem, so that the writer cannot put its own answer in the unit's place."""
    return f"This quoted text is a student's working: {quoted(unit)}\n\n{_QUESTION}"
