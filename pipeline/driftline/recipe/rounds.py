"""The `rounds` section of a recipe, and which tasks each round gets."""

from collections.abc import Sequence
from typing import Literal, TypeVar

from pydantic import Field, field_validator

from driftline.core.spec import Spec

T = TypeVar("T")


class RoundsSpec(Spec):
    shorthand = "count"

    count: int = Field(default=1, ge=1)
    tasks: Literal["disjoint", "same"] | int = "disjoint"
    previous: int = Field(default=0, ge=0)

    @field_validator("tasks", mode="before")
    @classmethod
    def _a_name_or_a_size(cls, given: object) -> object:
        if given not in ("disjoint", "same") and not (isinstance(given, int) and given >= 1):
            raise ValueError(f"expected `disjoint`, `same` or a number of tasks, not {given!r}")
        return given

    def tasks_of(self, number: int, tasks: Sequence[T]) -> list[T]:
        """Round `number`'s part of the training tasks, which are given in sampling order."""
        total = len(tasks)
        if self.tasks == "same":
            return list(tasks)
        if self.tasks == "disjoint":
            return list(tasks[(number - 1) * total // self.count : number * total // self.count])
        size = min(self.tasks, total)
        return [tasks[i % total] for i in range((number - 1) * size, number * size)]

    def selection(self) -> str:
        """Only what `tasks_of` depends on, for keys: adding rounds then reruns the least."""
        if self.tasks == "disjoint":
            return "same" if self.count == 1 else f"{self.count} slices"
        return str(self.tasks)
