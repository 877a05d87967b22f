"""Rewriters change trajectories just before training, and leave the stored sample as it is."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import polars as pl

from driftline.core.plugins import Plugin, by_kind
from driftline.core.records import Task, ToolSchema, Trajectory
from driftline.derive.outcomes import sft_drop_reason
from driftline.models.chat import Chat
from driftline.models.reprompting import with_system, with_system_edited
from driftline.rollouts.tokenizing import tokenize_log
from driftline.scorers.base import Scorer
from driftline.scorers.cases import Case
from driftline.scorers.judges.writer import Write, writer_of
from driftline.store.lookups import Lookups


@dataclass(frozen=True)
class Original:
    case: Case
    passes: bool
    detail: str | None
    """That of its score."""


@dataclass(frozen=True)
class Workbench:
    """What a rewriter works with."""

    chat: Chat
    tools: Sequence[ToolSchema]
    metric: Scorer
    write: Write | None
    """Asks the rewriter's `writer`, if it has one."""

    def with_system(self, case: Case, edit: Callable[[str], str]) -> Trajectory:
        """The same replies after an edited system prompt."""
        if case.log is None:
            return with_system(self.chat, self.tools, case.trajectory, edit)
        log = replace(case.log, messages=with_system_edited(case.log.messages, edit))
        turns, _ = tokenize_log(self.chat, log, case.trajectory.turns)
        messages: Any = with_system_edited(case.trajectory.messages, edit)
        return replace(case.trajectory, messages=messages, turns=turns)


class Rewriter(Plugin):
    takes_failures: ClassVar[bool] = False
    edits_the_prompt: ClassVar[bool] = False

    @abstractmethod
    def rewrite(self, originals: Sequence[Original], bench: Workbench) -> list[Trajectory | str]:
        """For each of some tasks' trajectories, its new form, or the reason for dropping it."""

    def drop_reason(self, passing: float) -> pl.Expr:
        """Over all `outcomes` and their `split`: why a scored one is not rewritten, or null."""
        return sft_drop_reason(passing)

    def problems(self, outcome: Scorer, metric: Scorer) -> Iterator[str]:
        """Why it cannot work with the scorer that decides success, or that of the evaluation."""
        return iter(())

    def gold_problem(self, task: Task) -> str | None:
        return None

    def contents(self, lookups: Lookups) -> dict[str, Any]:
        writer = writer_of(self)
        return self.identity() | ({"writer": writer.pinned_identity(lookups)} if writer else {})


BUILT_IN = {
    "rc_grpo": "driftline.methods.rewrites.rc_grpo:RewardMarkers",
    "mind": "driftline.methods.rewrites.mind:Mind",
    "trace_codegen": "driftline.methods.rewrites.trace_codegen:TraceCodegen",
}

AnyRewriter = Annotated[Rewriter, by_kind(Rewriter, BUILT_IN)]
