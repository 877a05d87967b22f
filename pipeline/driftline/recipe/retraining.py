"""The `retrain` section of a recipe. docs/operations.md describes a cycle."""

from typing import Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    field_validator,
    model_validator,
)

from driftline.core.spec import Spec


class ExtraEvaluation(BaseModel):
    """An entry of `retrain.sets`. Its other keys replace `evaluate`'s, and are validated there."""

    model_config = ConfigDict(frozen=True, extra="allow", allow_inf_nan=False)

    max_drop: float = Field(default=0.02, ge=0)

    @model_validator(mode="before")
    @classmethod
    def _a_name_is_the_source(cls, given: Any) -> Any:
        return {"tasks": given} if isinstance(given, str) else given


class HookSpec(Spec):
    hook: str | list[str] | None = Field(default=None, min_length=1)
    hook_timeout: float = Field(default=60, gt=0)


class RetrainSpec(HookSpec):
    start_from: Literal["base", "champion"] = "base"
    min_gain: float = 0.0
    error_budget: float | None = Field(default=0.05, gt=0, lt=1)
    min_tasks: int = Field(default=10, ge=1)
    max_cut_off: float | None = Field(default=None, ge=0, le=1)
    max_cut_off_rise: float | None = Field(default=0.05, ge=0, le=1)
    max_length_ratio: float | None = Field(default=1.5, gt=0)
    max_benchmark_drop: NonNegativeFloat | dict[str, NonNegativeFloat] | None = None
    sets: dict[str, ExtraEvaluation] = {}


class Schedule(Spec):
    """A recipe's name and hook. They are read first, so that the hook hears of a bad recipe too."""

    name: str = Field(min_length=1)
    retrain: HookSpec = HookSpec()

    @field_validator("retrain", mode="before")
    @classmethod
    def _only_the_hook(cls, given: Any) -> Any:
        known = given if isinstance(given, dict) else {}
        return {name: known[name] for name in HookSpec.model_fields if name in known}
