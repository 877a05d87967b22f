"""A reading of MinD: a long chain of thought becomes turns, up to the first right answer."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pydantic import Field

from driftline.core.records import THINK, THINK_END, Message, Trajectory, Turn
from driftline.methods.rewrites import Original, Rewriter, Workbench
from driftline.models.conversation import Conversation
from driftline.rollouts.tokenizing import tokenize_dialogue
from driftline.scorers.base import Scorer, Verifier, judge
from driftline.scorers.cases import Case
from driftline.scorers.judges.asking import Reply
from driftline.scorers.judges.fences import FencedTexts
from driftline.scorers.judges.writer import Writer

_INSTRUCTIONS = (
    "The solution may try several times, or check its result again. Write it out again as separate "
    "attempts, in its own words and order. End each attempt with a line 'Answer: ' and the answer "
    "that it reaches, right or wrong. Add nothing else."
)
_ANSWER_LINE = re.compile(r"(?im)^[ \t*#]*(?:final )?answer\**:.*\S.*$")


class Mind(Rewriter):
    writer: Writer
    feedback: str = Field(default="That is not correct. Try again.", min_length=1)

    def problems(self, outcome: Scorer, metric: Scorer) -> Iterator[str]:
        if not isinstance(metric, Verifier):
            yield "it verifies each attempt's answer. Name a verifier in evaluate.metric"

    def rewrite(self, originals: Sequence[Original], bench: Workbench) -> list[Trajectory | str]:
        cases = [one.case for one in originals]
        single = {
            place: case for place, case in enumerate(cases) if len(case.trajectory.turns) == 1
        }
        replies = dict(zip(single, bench.write(list(map(_prompt, single.values()))), strict=True))
        return [
            self._as_turns(case, replies[place], bench) if place in single else "several_turns"
            for place, case in enumerate(cases)
        ]

    def _as_turns(self, case: Case, reply: Reply | None, bench: Workbench) -> Trajectory | str:
        verifier, [original] = bench.metric, case.trajectory.turns
        assert isinstance(verifier, Verifier)
        if reply is None or reply.is_cut_off:
            return "writer_cut_off" if reply else "writer_failed"
        turns = [Turn.unsampled(text, n) for n, text in enumerate(units_in(reply.text), start=1)]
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


def units_in(text: str) -> list[str]:
    """The parts that each end with a line "Answer: …". What follows the last is no attempt."""
    ends = [line.end() for line in _ANSWER_LINE.finditer(text)]
    return [text[start:end].strip() for start, end in zip([0, *ends], ends, strict=False)]


def _prompt(case: Case) -> str:
    """Without its tags, or the writer might copy the reasoning into a thought of its own."""
    reasoning = case.trajectory.turns[0].reply.replace(THINK, "").replace(THINK_END, "\n")
    problem = [Message(role="user", content=case.task.prompt)]
    solution = [Message(role="assistant", content=reasoning.strip())]
    return f"{FencedTexts((), problem=problem, solution=solution)}\n\n{_INSTRUCTIONS}"
