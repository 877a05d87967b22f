"""The scorer and verifier interfaces, and the rules that hold for all of them."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import astuple, dataclass, field, replace
from statistics import fmean
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from driftline.core import exact_json
from driftline.core.concurrency import in_threads
from driftline.core.errors import one_line
from driftline.core.hashing import digest
from driftline.core.plugins import Plugin
from driftline.core.records import Task, Turn, Verdict
from driftline.core.spec import RUNTIME
from driftline.models.policy import Policy
from driftline.scorers.cases import Case
from driftline.scorers.columns import problem_in
from driftline.scorers.marks import marked_or_whole
from driftline.scorers.words import mentions, words
from driftline.store.artifacts import Rows
from driftline.store.jobs import Store
from driftline.store.lookups import Lookups

Verdicts = dict[int | None, Verdict]
"""Verdicts by turn number. The last key, None, holds that of the whole trajectory."""
TRUNCATED = Verdict(0.0, "truncated")
NO_ANSWER = Verdict(0.0, "no_answer")
NO_GOLD = "the task has no gold answer"


@dataclass(frozen=True)
class Scored:
    verdicts: list[Verdicts]
    comparisons: Rows = field(default_factory=list)


Scoring = Callable[[Sequence[Case]], Scored]
"""Scores a batch of cases. All the cases of a task must be in the same batch."""


class Scorer(Plugin):
    is_graded: ClassVar[bool] = True
    """Whether the scores rank trajectories even when none of them passes."""
    compares: ClassVar[bool] = False
    """Whether it plays a task's trajectories off in pairs, and so fills `comparisons`."""
    reads_the_group: ClassVar[bool] = False
    """Whether a trajectory's score depends on its task's other trajectories in any other way."""
    reads_calls: ClassVar[bool] = False
    """Whether its scores mean nothing in an environment without tools."""
    runs_policy: ClassVar[bool] = False
    """Whether the scorer measures the sampling policy instead of the task's success."""

    verdicts_version: ClassVar[int] = 1
    """Raise it when a correction changes verdicts. Stored samples are then scored again."""

    pass_at: float | None = None

    @abstractmethod
    def scoring(self, store: Store, usage: Counter[str]) -> AbstractContextManager[Scoring]:
        """Opens what scoring needs, such as a model. Calls and tokens are counted in `usage`."""

    @contextmanager
    def opened(self, store: Store, usage: Counter[str]) -> Iterator[Scoring]:
        """`scoring`, except that a trajectory whose environment failed gets null unseen."""

        def null(case: Case) -> Verdicts:
            verdict = Verdict(
                None, "error", detail=f"the environment failed: {case.trajectory.failure}"
            )
            last: Verdicts = {len(case.trajectory.turns): verdict} if self.scores_turns else {}
            return last | {None: verdict}

        def score(cases: Sequence[Case]) -> Scored:
            scored = scoring([case for case in cases if not case.trajectory.failure])
            rest = iter(scored.verdicts)
            verdicts = [null(case) if case.trajectory.failure else next(rest) for case in cases]
            return replace(scored, verdicts=verdicts)

        with self.scoring(store, usage) as scoring:
            yield score

    @property
    def passing(self) -> float:
        """The least value that is a success."""
        return self._default_pass_at() if self.pass_at is None else self.pass_at

    @property
    def scores_turns(self) -> bool:
        """Whether each turn gets a score. Scorers that offer the choice have a `per` setting."""
        return getattr(self, "per", "trajectory") == "turn"

    @property
    def holds_model(self) -> bool:
        return False

    @property
    def gpus_per_replica(self) -> int:
        return int(self.holds_model)

    def batches_at_once(self, cases_each: int) -> int:
        """How many batches of this size keep the scorer busy. Each gets a thread of its own."""
        return 1

    def passes(self, verdict: Verdict) -> bool:
        return verdict.status == "ok" and (verdict.value or 0) >= self.passing

    def contents(self, lookups: Lookups) -> dict[str, Any]:
        """Everything that affects the scores, to be hashed into the stage's key."""
        return {name: value for name, value in self.identity().items() if name != "pass_at"}

    def judgement(self, lookups: Lookups) -> dict[str, Any]:
        """All that decides what passes, for the key of a job that verifies replies itself."""
        versioned = {"passing": self.passing, "verdicts_version": self.verdicts_version}
        return self.contents(lookups) | versioned

    def on(self, policy: Policy) -> Self:
        """Returns the scorer bound to the sampling policy, for scorers with `runs_policy`."""
        return self

    def check_setup(self, lookups: Lookups) -> None:
        """Raises BadInputError if the scorer would fail on every task. Loads no weights."""

    def warn_if_unreachable(self) -> None:
        """Warns, before sampling, if a service that the scorer needs does not answer."""

    def gold_problem(self, task: Task) -> str | None:
        """Why the task's gold answer is unusable, or None if it is fine. Called before sampling."""
        return problem_in(lambda: self._read_gold(task))

    def gold_reading(self, task: Task) -> str | None:
        """What a usable gold answer is taken to mean, for `check` to show."""
        return None

    def columns_read(self, task: Task) -> Any:
        """The values that the scorer reads from a task's row. Changing others repeats no work."""
        return task.columns if self.is_users_own else None

    def digest_of(self, case: Case) -> str:
        """A hash of everything that the scorer sees of a case: equal digests mean equal scores."""
        task, trajectory = case.task, case.trajectory
        turns = [(turn.text, turn.stop_reason, turn.tool_status) for turn in trajectory.turns]
        given = (case.log.reward, case.log.tools) if case.log else None
        read = exact_json.dumps([self.columns_read(task), given])
        dialogue: tuple[object, ...] = (trajectory.messages, case.places, turns)
        if trajectory.steps or case.ends_on_a_call:
            dialogue += (trajectory.end_reason, list(map(astuple, trajectory.steps)))
        return digest(task.task_id, task.system, task.prompt, task.answer, read, dialogue)

    def _read_gold(self, task: Task) -> Any:
        """The task's gold data, parsed. Raises ValueError or BadInputError if it is unusable."""
        return self.columns_read(task)

    def _default_pass_at(self) -> float:
        return 1.0


class DirectScorer(Scorer):
    """A scorer that needs no model and scores each trajectory alone, on several threads."""

    threads: Annotated[int, RUNTIME] = Field(default=4, ge=1)

    @abstractmethod
    def verdicts_on(self, case: Case) -> Verdicts: ...

    @contextmanager
    def scoring(self, store: Store, usage: Counter[str]) -> Iterator[Scoring]:
        yield lambda cases: Scored(in_threads(self.threads, self.verdicts_on, cases))


class Verifier(DirectScorer):
    """Decides whether a reply is right. Its methods are called from several threads."""

    is_graded: ClassVar[bool] = False

    per: Literal["turn", "trajectory"] = "turn"

    @abstractmethod
    def verify(self, task: Task, reply: str) -> Verdict:
        """Judges a reply that the policy finished. A value of 1 or more is a success."""

    def reveals(self, task: Task, text: str) -> bool:
        """Whether text, such as a hint, gives the answer away. True if the verifier fails on it."""
        if mentions(text, task.answer):
            return True
        verdict = _checked(lambda: self.verify(task, text), text)
        return verdict.value is None or self.passes(verdict)

    def verdicts_on(self, case: Case) -> Verdicts:
        """Verifies each turn that is an answer. The trajectory gets its last turn's verdict."""
        *earlier, last = case.trajectory.turns
        last = replace(last, tool_status=None) if case.ends_on_a_call else last
        is_yes_or_no = case.task.derived_as == "verify"
        whole = judge(self, case.task, last) if is_yes_or_no else self._verdict_at(case, last)
        if not self.scores_turns:
            return {None: whole}
        answers = (turn for turn in earlier if not turn.tool_status)
        by_turn: Verdicts = {turn.turn: self._verdict_at(case, turn) for turn in answers}
        return by_turn | {last.turn: whole, None: whole}

    def _verdict_at(self, case: Case, turn: Turn) -> Verdict:
        return judge(self, case.task, turn)


def verifies_turns(scorer: Scorer) -> bool:
    """Whether it reads an answer in each turn, and says if that is right."""
    return isinstance(scorer, Verifier) and scorer.scores_turns


def judge(verifier: Verifier, task: Task, turn: Turn) -> Verdict:
    """Verifies a turn. The curriculum's verify tasks take a yes or no, whatever the verifier."""
    verify = verify_yes_or_no if task.derived_as == "verify" else verifier.verify
    return safe_verdict(turn, lambda: verify(task, turn.reply))


def verify_yes_or_no(task: Task, reply: str) -> Verdict:
    """The marked answer, or else the reply, must start or end with "yes" or "no", but not both."""
    said = words(marked_or_whole(reply))
    if len(given := {"yes", "no"} & {*said[:1], *said[-1:]}) != 1:
        return NO_ANSWER
    return Verdict(float(task.answer in given), answer=given.pop())


def safe_verdict(turn: Turn, verify: Callable[[], Verdict]) -> Verdict:
    """Calls `verify`, except on an unfinished reply. A verifier's failure gives null, never 0."""
    return TRUNCATED if turn.cut_off or turn.tool_status else _checked(verify, turn.reply)


def _checked(verify: Callable[[], Verdict], reply: str) -> Verdict:
    try:
        verdict = verify()
        if verdict.status in ("timeout", "error"):
            return Verdict(None, verdict.status, verdict.answer, verdict.detail)
        if verdict.status != "ok":
            return Verdict(0.0, verdict.status, None, verdict.detail)
        if verdict.value is None or not math.isfinite(verdict.value):
            raise ValueError(f"the verifier returned {verdict.value} with the status 'ok'")
        answer = reply if verdict.answer is None else str(verdict.answer)
        return Verdict(float(verdict.value), "ok", answer, verdict.detail)
    except Exception as error:
        return Verdict(None, "error", detail=one_line(error))


def mean_of_turns(case: Case, rated: Mapping[int, Verdict]) -> Verdicts:
    """Adds the trajectory's verdict: the mean of the turns', or a failure if any turn failed.

    The turns that `rated` lacks were cut off.
    """
    by_turn: Verdicts = {t.turn: rated.get(t.turn, TRUNCATED) for t in case.trajectory.turns}
    failure = next((verdict for verdict in by_turn.values() if verdict.value is None), None)
    whole = failure or Verdict(fmean(verdict.value or 0.0 for verdict in by_turn.values()))
    return by_turn | {None: TRUNCATED if case.is_unfinished else whole}
