"""The `evaluate` section of a recipe."""

from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, TypeAdapter, ValidationInfo, field_validator

from driftline.core.spec import IF_SET, Spec
from driftline.environments import AnyEnvironment
from driftline.models.benchmarks import BenchmarkSpec
from driftline.models.policy import model_location
from driftline.models.samplers import AnySampler
from driftline.scorers import AnyScorer
from driftline.scorers.base import Scorer
from driftline.sources.tasks import TasksSpec

PLAIN = {"evaluate.greedy": False, "evaluate.benchmarks": [], "retrain.max_benchmark_drop": None}
"""Overrides for an evaluation that is wanted only for its main figure."""


class EvaluateSpec(Spec):
    """Settings left as None are those of `sample`."""

    split: Literal["holdout", "validation"] = "holdout"
    tasks: TasksSpec | None = None
    metric: str | Scorer | None = None
    per_task: int = Field(default=1, ge=1)
    greedy: bool = True
    temperature: float | None = Field(default=None, ge=0, le=2)
    max_tokens: int | None = Field(default=None, ge=1)
    environment: AnyEnvironment | None = None
    sampler: AnySampler | None = None
    against: str | None = None
    model: Annotated[str | None, IF_SET] = None
    benchmarks: Annotated[tuple[BenchmarkSpec, ...], IF_SET] = ()
    budgets: Annotated[tuple[PositiveInt, ...], IF_SET] = ()

    @field_validator("metric", mode="plain")
    @classmethod
    def _a_name_or_a_scorer(cls, given: Any, info: ValidationInfo) -> Any:
        if given is None or isinstance(given, str):
            return given
        return TypeAdapter(AnyScorer).validate_python(given, context=info.context)

    @field_validator("budgets", mode="before")
    @classmethod
    def _a_number_is_the_most(cls, given: Any) -> Any:
        return list(range(1, given + 1)) if isinstance(given, int) and given > 0 else given

    @field_validator("budgets")
    @classmethod
    def _in_order(cls, budgets: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(set(budgets)))

    @field_validator("benchmarks", mode="before")
    @classmethod
    def _one_is_a_list(cls, given: Any) -> Any:
        return [given] if isinstance(given, str | dict) else given or []

    @field_validator("benchmarks")
    @classmethod
    def _each_once(cls, benchmarks: tuple[BenchmarkSpec, ...]) -> tuple[BenchmarkSpec, ...]:
        for name, count in Counter(one.name for one in benchmarks).items():
            if count > 1:
                raise ValueError(f"{name} is listed {count} times. Keep one")
        return benchmarks

    @field_validator("against", "model")
    @classmethod
    def _locate(cls, written: str | None, info: ValidationInfo) -> str | None:
        return written and model_location(written, info)

    @field_validator("tasks", mode="before")
    @classmethod
    def _a_name_is_the_source(cls, given: Any) -> Any:
        if isinstance(given, dict) and (names := {"holdout", "validation"} & given.keys()):
            raise ValueError(f"all of these tasks are played. Remove {min(names)}")
        return {"source": given} if isinstance(given, str) else given
