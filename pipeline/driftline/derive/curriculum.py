"""The `curriculum` section of a recipe: allocating a round's rollouts, and deriving new tasks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Self

from pydantic import Field, model_validator

from driftline.core.hashing import digest, uniform_from
from driftline.core.records import DERIVED_AS, Task, Turn, without_reasoning
from driftline.core.spec import Spec

_MAX_MULTIPLE = 4
"""No task gets more than this multiple of `per_task` rollouts."""
_MIN_ROLLOUTS = 2


class CurriculumSpec(Spec):
    pilot: int | None = Field(default=None, ge=2)
    min_success: float = Field(default=0.2, gt=0, lt=1)
    max_success: float = Field(default=0.85, gt=0, lt=1)
    revise: bool = False
    verify: bool = False

    @model_validator(mode="after")
    def _a_pilot_can_select(self) -> Self:
        if self.pilot and not any(self.selects(n / self.pilot) for n in range(self.pilot)):
            raise ValueError(
                f"no share of {self.pilot} rollouts lies from min_success to max_success. Widen "
                "them, or raise pilot"
            )
        return self

    @property
    def derives_tasks(self) -> bool:
        return self.revise or self.verify

    def selects(self, success: float) -> bool:
        return self.min_success <= success <= self.max_success


def allocate_rollouts(
    successes: Mapping[str, float | None], per_task: int, spec: CurriculumSpec
) -> dict[str, int]:
    """Allocates rollouts as in RODS: to tasks of middling success rate m, in ratio to m (1 - m).

    A task whose pilot rollouts could not be scored keeps `per_task`.
    """
    worth = {t: m * (1 - m) for t, m in successes.items() if m is not None and spec.selects(m)}
    counts = {task: per_task if m is None else 0 for task, m in successes.items()}
    budget, total = per_task * len(counts) - sum(counts.values()), sum(worth.values())
    exact = {task: budget * value / total for task, value in worth.items()}
    spare = budget - sum(map(int, exact.values()))
    for place, task in enumerate(sorted(exact, key=lambda task: (-(exact[task] % 1), task))):
        rounded = int(exact[task]) + (place < spare)
        counts[task] = max(_MIN_ROLLOUTS, min(_MAX_MULTIPLE * per_task, rounded))
    return counts


def revisions(
    task: Task, answers: Sequence[tuple[Turn, bool]], round_number: int, spec: CurriculumSpec
) -> Iterator[Task]:
    """Derives REVES's revise and verify tasks from a rollout that failed and then recovered.

    `answers` has each turn and whether it passed. Cut-off replies are skipped. New tasks keep the
    original's split.
    """
    passed = [passes for _, passes in answers]
    if not any(passed) or passed[0]:
        return

    def made(kind: str, prompt: str, answer: str) -> Task:
        name = f"{task.task_id}:r{round_number}-{kind}-{digest(prompt)[:8]}"
        columns = {**task.columns, DERIVED_AS: kind}
        return replace(task, task_id=name, prompt=prompt, answer=answer, columns=columns)

    for turn, passes in answers[: passed.index(True) + 1]:
        if turn.cut_off or not (reply := without_reasoning(turn.reply).strip()):
            continue
        shown = f"{task.prompt}\n\nHere is an attempt:\n{reply}\n\n"
        if spec.revise and not passes:
            yield made("revise", f"{shown}It is not correct. Give the right answer.", task.answer)
        if spec.verify:
            question = f"{shown}Is it correct? Answer yes or no."
            yield made("verify", question, "yes" if passes else "no")


def surplus(tasks: Iterable[Task]) -> list[Task]:
    """The verify tasks to drop so that each split has as many "yes" answers as "no" answers."""
    sides: dict[str, dict[str, list[Task]]] = defaultdict(lambda: {"yes": [], "no": []})
    for task in sorted(tasks, key=lambda task: uniform_from("balance", task.task_id)):
        if task.derived_as == "verify":
            sides[task.split][task.answer].append(task)
    dropped = []
    for split in sides.values():
        kept = min(len(split["yes"]), len(split["no"]))
        dropped += split["yes"][kept:] + split["no"][kept:]
    return dropped
