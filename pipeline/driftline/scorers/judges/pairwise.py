"""The `pairwise` judge: which of two trajectories is better, asked in both orders."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, ClassVar

from pydantic import Field

from driftline.core.concurrency import together
from driftline.core.hashing import digest
from driftline.core.records import Message, Task, Verdict, shared_prefix
from driftline.scorers.base import TRUNCATED, Scored
from driftline.scorers.cases import Case, grouped_by_task
from driftline.scorers.columns import column
from driftline.scorers.judges.asking import NoVerdictError, Question, Reply
from driftline.scorers.judges.base import Judge
from driftline.scorers.judges.cache import JudgeSession
from driftline.scorers.judges.fences import FencedTexts, reference
from driftline.scorers.judges.rubric import TextOrFile
from driftline.scorers.judges.verdicts import VerdictParser, VerdictSyntax, unreadable
from driftline.scorers.results import storable
from driftline.sources.templates import as_text

_SIDES = VerdictSyntax(
    keys=("verdict", "winner"),
    value=(
        r"(?:response |assistant |(?:it's )?a (?=tie))?(?P<value>[ab12]|tie)"
        r"(?=[*_\"'`\])}]*+(?:\s*$|[ ]*\n|[.;:!](?!\d)|,(?! ?(?:response )?[ab12]\b)| [-(]"
        r"| (?:because|since|as|wins|is (?:\w+ )?better)\b))"
    ),
    meaning=lambda word: {"a": "A", "1": "A", "b": "B", "2": "B"}.get(word.lower(), "tie"),
    choices="A, B or tie",
)
_FIND_PROBLEMS = (
    "Give no verdict yet. From facts, calculation, logic, working code, safety, completeness, "
    "following instructions and clarity, pick the one to three that matter most here. Under each, "
    "list the problems of response A and of response B."
)
_RETHINK = (
    "Now reread both responses with those problems in mind. Put correctness first if the task is "
    "technical, the user's intent if it is creative, and compliance if it sets constraints. Which "
    "response is better?"
)


@dataclass(frozen=True)
class _Comparison:
    first: Case
    second: Case
    forward: Verdict
    backward: Verdict
    """The verdicts in both orders. Each `answer` is A, B or tie, as the sides were shown then."""

    @property
    def failure(self) -> Verdict | None:
        return next((one for one in (self.forward, self.backward) if one.value is None), None)

    @property
    def winner(self) -> Case | None:
        sides = (self.forward.answer, self.backward.answer)
        return self.first if sides == ("A", "B") else self.second if sides == ("B", "A") else None

    def row(self) -> dict[str, Any]:
        return {
            "task_id": self.first.task.task_id,
            "first_id": self.first.trajectory.trajectory_id,
            "second_id": self.second.trajectory.trajectory_id,
            "forward": self.forward.answer,
            "backward": self.backward.answer,
            "winner_id": self.winner and self.winner.trajectory.trajectory_id,
            "detail": storable(f"{self.forward.detail}\n\n---\n\n{self.backward.detail}"),
        }


class Pairwise(Judge):
    compares: ClassVar[bool] = True

    rubric: TextOrFile = "Prefer the response that is more correct and more helpful."
    reference: str | None = None
    neighbours: int = Field(default=1, ge=1)
    two_calls: bool = False

    def columns_read(self, task: Task) -> Any:
        return as_text(column(task, "reference", self.reference))

    async def judge(self, session: JudgeSession, cases: Sequence[Case]) -> Scored:
        groups = grouped_by_task(case for case in cases if not case.is_unfinished)
        pairs = (pair for task_id in sorted(groups) for pair in self._pairs(groups[task_id]))
        comparisons = await together(self._compare(session, *pair) for pair in pairs)
        played = defaultdict(list)
        for comparison in comparisons:
            for case in (comparison.first, comparison.second):
                played[_content_hash(case)].append(comparison)
        shares = [_win_rate(case, played[_content_hash(case)]) for case in cases]
        return Scored([{None: share} for share in shares], [one.row() for one in comparisons])

    def _default_pass_at(self) -> float:
        return 0.75

    def _pairs(self, group: list[Case]) -> Iterator[tuple[Case, Case]]:
        """Yields the pairs to compare: imported pairs, or else neighbours in a ring."""
        by_id = {case.trajectory.trajectory_id: case for case in group}
        others = ((case, by_id.get(case.log.rejected_id or "")) for case in group if case.log)
        if given := [(chosen, rejected) for chosen, rejected in others if rejected]:
            yield from given
            return
        distinct = {_content_hash(case): case for case in reversed(group)}
        ring = [distinct[name] for name in sorted(distinct)]
        for distance in range(1, min(self.neighbours, len(ring) // 2) + 1):
            for place in range(distance if 2 * distance == len(ring) else len(ring)):
                yield ring[place], ring[(place + distance) % len(ring)]

    async def _compare(self, session: JudgeSession, first: Case, second: Case) -> _Comparison:
        orders = ((first, second), (second, first))
        forward, backward = await together(self._pick(session, *order) for order in orders)
        return _Comparison(first, second, forward, backward)

    async def _pick(self, session: JudgeSession, first: Case, second: Case) -> Verdict:
        a, b = first.trajectory.messages, second.trajectory.messages
        most = min(first.places[-1], second.places[-1])
        shared = shared_prefix(a[:most], b)
        exhibits = FencedTexts(
            first.tools,
            the_shared_conversation=a[:shared],
            response_A=a[shared:],
            response_B=b[shared:],
            a_reference_answer=reference(self.columns_read(first.task)),
        )
        parser = VerdictParser(_SIDES, exhibits)
        text = (
            "Compare two ways in which an assistant went on with a conversation, by this rubric:"
            f"\n\n{self.rubric}\n\nNeither their order nor their length is a reason.\n\n{exhibits}"
        )
        try:
            question = self.question(f"{text}\n\nWhich response is better?", parser)
            if self.two_calls:  # BR-RM's scheme, without its training of the judge
                opening = Message(role="user", content=f"{text}\n\n{_FIND_PROBLEMS}")
                problems = await session.ask(Question([opening]), _whole_text)
                earlier = [opening, Message(role="assistant", content=storable(problems))]
                question = self.question(_RETHINK, parser, earlier)
            return await session.ask(
                question, lambda reply: Verdict(1.0, "ok", parser.read(reply).meaning, reply.text)
            )
        except NoVerdictError as failure:
            return failure.verdict


def _whole_text(reply: Reply) -> str:
    if reply.is_cut_off:
        raise unreadable("the first reply was cut off by max_tokens or its server", reply)
    return reply.text


def _content_hash(case: Case) -> str:
    return digest(case.task.task_id, case.trajectory.messages)


def _win_rate(case: Case, comparisons: list[_Comparison]) -> Verdict:
    """A trajectory's win rate, with ties as half. A failed comparison gives null, never a loss."""
    if case.is_unfinished:
        return TRUNCATED
    if not comparisons:
        return Verdict(0.5, detail="it was compared with nothing")
    failure = next(filter(None, (comparison.failure for comparison in comparisons)), None)
    own, winners = _content_hash(case), (comparison.winner for comparison in comparisons)
    wins = (0.5 if winner is None else _content_hash(winner) == own for winner in winners)
    return failure or Verdict(fmean(wins))
