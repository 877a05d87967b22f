"""A reading of MORA: a prompt whose replies differ in one goal alone is made to involve more."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

from pydantic import Field

from driftline.core.records import Task
from driftline.methods.variants import TaskTransform, Trial, Variant
from driftline.scorers.base import Scorer
from driftline.scorers.judges.asking import Reply
from driftline.scorers.judges.writer import quoted


class Mora(TaskTransform):
    pair_rule: ClassVar[str] = "pareto"

    goals: dict[str, str] = Field(min_length=2)
    """For each scorer, what it rewards, in words for the writer."""
    min_range: float = Field(default=0.0, ge=0)

    def reads(self) -> list[str]:
        return list(self.goals)

    def needs_variants(self, trial: Trial) -> bool:
        return len(self._varying(trial)) == 1

    def prompt(self, task: Task, trial: Trial) -> str:
        varying = self._varying(trial)
        others = "; ".join(goal for name, goal in self.goals.items() if name not in varying)
        return (
            f"This quoted text is a request to an assistant: {quoted(task.prompt)}\n\n"
            "Rewrite the request so that it still asks for the same, with the same right answer, "
            f"and a reply can also do better or worse at this: {others}. "
            "Write only the new request."
        )

    def variants(self, task: Task, reply: Reply, outcome: Scorer) -> Iterator[Variant]:
        problem = "unchanged" if reply.text in ("", task.prompt) else None
        yield Variant("rewritten", reply.text, "writer_cut_off" if reply.is_cut_off else problem)

    def drop_reasons(self, original: Trial, variants: Sequence[Trial]) -> list[str | None]:
        before = len(self._varying(original))
        return [None if len(self._varying(one)) > before else "no_more_goals" for one in variants]

    def _varying(self, trial: Trial) -> list[str]:
        scores = ((name, trial.scores.get(name)) for name in self.goals)
        return [name for name, own in scores if own and max(own) - min(own) > self.min_range]
