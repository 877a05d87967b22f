"""The `filter` section of a recipe. Each of its detectors has a module here."""

from typing import Any, Literal

from pydantic import Field, field_validator

from driftline.core.plugins import FunctionName, member_identity
from driftline.core.spec import Spec
from driftline.derive.filters.contamination import EvaluationSet
from driftline.store.lookups import Lookups


class FilterSpec(Spec):
    where: str | None = Field(default=None, min_length=1)
    function: FunctionName | None = None
    near_duplicates: float | None = Field(default=None, ge=0.5, le=1)
    contamination: list[EvaluationSet] = []
    personal_data: Literal["drop", "redact"] | None = None

    def __bool__(self) -> bool:
        return any(value for _, value in self)

    @field_validator("contamination", mode="before")
    @classmethod
    def _each_names_a_source(cls, given: Any) -> Any:
        listed = given if isinstance(given, list) else [given] if given else []
        return [
            one if isinstance(one, dict) and "source" in one else {"source": one} for one in listed
        ]

    @property
    def reads_scores(self) -> bool:
        return bool(self.where or self.function)

    def contents(self, lookups: Lookups) -> dict[str, Any]:
        return self.identity() | {
            "function": self.function and member_identity(self.function),
            "contamination": [one.contents(lookups) for one in self.contamination],
        }
