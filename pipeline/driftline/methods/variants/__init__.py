"""Task transforms: a writer makes variants of the tasks that teach little as they are.

A trial finds those tasks, and a second one decides which variants join the round's tasks.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

from pydantic import Field

from driftline.core.plugins import Plugin, by_kind
from driftline.core.records import Task
from driftline.scorers.base import Scorer
from driftline.scorers.judges.asking import Reply
from driftline.scorers.judges.writer import Writer
from driftline.store.lookups import Lookups


@dataclass(frozen=True)
class Trial:
    """A task's attempts. Those whose score failed are in no count."""

    successes: int = 0
    failures: int = 0
    scores: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """By scorer, those of the attempts that were not cut off."""


@dataclass(frozen=True)
class Variant:
    label: str
    prompt: str = ""
    problem: str | None = None
    """Why it cannot be used."""


class TaskTransform(Plugin):
    pair_rule: ClassVar[str | None] = None
    """The default of `pair.rule`."""

    writer: Writer
    attempts: int = Field(default=8, ge=2)

    @abstractmethod
    def needs_variants(self, trial: Trial) -> bool: ...

    @abstractmethod
    def prompt(self, task: Task, trial: Trial) -> str:
        """What the writer is asked."""

    @abstractmethod
    def variants(self, task: Task, reply: Reply, outcome: Scorer) -> Iterator[Variant]: ...

    @abstractmethod
    def drop_reasons(self, original: Trial, variants: Sequence[Trial]) -> list[str | None]:
        """For the usable variants of one task, in their order. None keeps one."""

    def reads(self) -> list[str]:
        """The scorers of a trial, beside the one that decides success."""
        return []

    def problems(self, outcome: Scorer) -> Iterator[str]:
        return iter(())

    def contents(self, lookups: Lookups) -> dict[str, Any]:
        return self.identity() | {"writer": self.writer.pinned_identity(lookups)}


BUILT_IN = {
    "cog_drift": "driftline.methods.variants.cog_drift:CogDrift",
    "mora": "driftline.methods.variants.mora:Mora",
}

AnyTaskTransform = Annotated[TaskTransform, by_kind(TaskTransform, BUILT_IN)]
