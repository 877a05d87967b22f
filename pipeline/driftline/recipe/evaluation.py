"""The `evaluate` section of a recipe."""

from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    PlainValidator,
    PositiveInt,
    TypeAdapter,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from driftline.core.spec import IF_SET, Spec
from driftline.environments import AnyEnvironment
from driftline.models.policy import model_location
from driftline.models.samplers import AnySampler
from driftline.scorers import AnyScorer
from driftline.scorers.base import Scorer
from driftline.sources.tasks import TasksSpec


def _a_name_or_a_scorer(given: Any, info: ValidationInfo) -> str | Scorer | None:
    if given is None or isinstance(given, str):
        return given
    scorer: Scorer = TypeAdapter(AnyScorer).validate_python(given, context=info.context)
    return scorer


class EvaluateSpec(Spec):
    """Settings left as None are those of `sample`."""

    split: Literal["holdout", "validation"] = "holdout"
    tasks: TasksSpec | None = None
    metric: Annotated[str | Scorer | None, PlainValidator(_a_name_or_a_scorer)] = None
    per_task: int = Field(default=1, ge=1)
    greedy: bool = True
    temperature: float | None = Field(default=None, ge=0, le=2)
    max_tokens: int | None = Field(default=None, ge=1)
    environment: AnyEnvironment | None = None
    sampler: AnySampler | None = None
    against: str | None = None
    budgets: Annotated[tuple[PositiveInt, ...], IF_SET] = ()

    @field_validator("budgets", mode="wrap")
    @classmethod
    def _a_number_is_the_most(cls, given: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        is_a_number = isinstance(given, int) and given > 0
        return tuple(sorted(set(validate(list(range(1, given + 1)) if is_a_number else given))))

    @field_validator("against")
    @classmethod
    def _locate(cls, written: str | None, info: ValidationInfo) -> str | None:
        return written and model_location(written, info)

    @field_validator("tasks", mode="before")
    @classmethod
    def _a_name_is_the_source(cls, given: Any) -> Any:
        if isinstance(given, dict) and (names := {"holdout", "validation"} & given.keys()):
            raise ValueError(f"all of these tasks are played. Remove {min(names)}")
        return {"source": given} if isinstance(given, str) else given
