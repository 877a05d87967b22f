"""The `rubric` judge: a model rates a dialogue on a numeric scale."""

import math
import re
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidationInfo, field_validator

from driftline.core.concurrency import together
from driftline.core.records import Message, Task, Verdict
from driftline.core.spec import locate_file
from driftline.scorers.base import TRUNCATED, Scored, Verdicts, mean_of_turns
from driftline.scorers.cases import Case
from driftline.scorers.columns import column
from driftline.scorers.judges.asking import NoVerdictError, Reply
from driftline.scorers.judges.base import Judge
from driftline.scorers.judges.cache import JudgeSession
from driftline.scorers.judges.fences import FencedTexts, reference
from driftline.scorers.judges.verdicts import Parsed, VerdictParser, VerdictSyntax, unreadable
from driftline.sources.templates import as_text
from driftline.sources.text import read_text

_SCORE = (
    r"(?P<value>-?\d{1,6}(?:\.\d+)?+)(?![\w%])"
    r"(?P<rest>\**(?: ?/ ?| \(?out of |[-\u2013,]| or | to | [-\u2013] (?=\d+\W*$))\d+(?:\.\d+)?)?"
)
_WHOLE, _LAST = "the assistant's part in", "only the assistant's last message in"
_MIN_MASS = 0.5
"""If the scale's labels have less probability than this, the token was not really a score."""


def _read_if_a_file(written: str, info: ValidationInfo) -> str:
    if not re.fullmatch(r"\S+\.(?:txt|md)", written):
        return written
    return "".join(read_text(locate_file(written, info))).strip()


TextOrFile = Annotated[str, Field(min_length=1), AfterValidator(_read_if_a_file)]


class Rubric(Judge):
    rubric: TextOrFile
    scale: tuple[int, int] = (1, 5)
    reference: str | None = None
    expected: bool = True
    per: Literal["turn", "trajectory"] = "trajectory"

    @field_validator("scale")
    @classmethod
    def _rises(cls, scale: tuple[int, int]) -> tuple[int, int]:
        if scale[0] >= scale[1]:
            raise ValueError("expected the lowest score and then the highest, as in [1, 5]")
        return scale

    def columns_read(self, task: Task) -> Any:
        return as_text(column(task, "reference", self.reference))

    async def judge(self, session: JudgeSession, cases: Sequence[Case]) -> Scored:
        return Scored(await together(self._verdicts(session, case) for case in cases))

    @property
    def _uses_logprobs(self) -> bool:
        """Whether to use the expected score. That needs one-digit labels: 10 starts like 1."""
        return self.expected and self.scale[0] >= 0 and self.scale[1] <= 9

    def _default_pass_at(self) -> float:
        low, high = self.scale
        return low + 0.625 * (high - low)  # on 1 to 5, an expected score that rounds to 4

    async def _verdicts(self, session: JudgeSession, case: Case) -> Verdicts:
        if not self.scores_turns:
            if case.is_unfinished:
                return {None: TRUNCATED}
            return {None: await self._rate(session, case, case.trajectory.messages, _WHOLE)}
        turns = case.trajectory.turns
        finished = {turn.turn: case.up_to(turn) for turn in turns if not turn.cut_off}
        rated = await together(self._rate(session, case, seen, _LAST) for seen in finished.values())
        return mean_of_turns(case, dict(zip(finished, rated, strict=True)))

    async def _rate(
        self, session: JudgeSession, case: Case, shown: Sequence[Message], part: str
    ) -> Verdict:
        low, high = self.scale
        gold = reference(self.columns_read(case.task))
        exhibits = FencedTexts(case.tools, the_conversation=shown, a_reference_answer=gold)
        choices = f"a whole number from {low} to {high}"
        syntax = VerdictSyntax(("score", "rating"), _SCORE, lambda n: f"{float(n):g}", choices)
        parser = VerdictParser(syntax, exhibits)
        text = (
            f"Rate {part} a conversation, from {low} (worst) to {high} (best), by this rubric:\n\n"
            f"{self.rubric}\n\n{exhibits}"
        )
        question = self.question(text, parser, wants_odds=self._uses_logprobs)
        try:
            return await session.ask(question, partial(self._read, parser))
        except NoVerdictError as failure:
            return failure.verdict

    def _read(self, parser: VerdictParser, reply: Reply) -> Verdict:
        found, (low, high) = parser.read(reply), self.scale
        is_out_of_top = re.fullmatch(rf"[* (]*(/|out of) ?{high}(\.0+)?", found.rest)
        if not low <= float(found.meaning) <= high or (found.rest and not is_out_of_top):
            raise unreadable(f"the reply's score is not one number from {low} to {high}", reply)
        expected = _expected(reply, found, range(low, high + 1)) if self._uses_logprobs else None
        value = float(found.meaning) if expected is None else expected
        return Verdict(value, answer=found.meaning, detail=reply.text)


def _expected(reply: Reply, found: Parsed, labels: range) -> float | None:
    """The mean of the labels, each weighted by its probability where the score was written."""
    digit = found.meaning
    if len(digit) != 1:
        return None
    # Counted from the end, since an endpoint's tokens may start with reasoning that its text lacks.
    remaining = reply.text.count(digit, found.at)
    for token, logprobs in reversed(reply.digits):
        if (remaining := remaining - token.count(digit)) <= 0:
            others = logprobs.items() if token.strip() == digit else ()
            mass = [(int(n), math.exp(min(logp, 0))) for n, logp in others if int(n) in labels]
            total = sum(share for _, share in mass)
            return sum(n * share for n, share in mass) / total if total >= _MIN_MASS else None
    return None
