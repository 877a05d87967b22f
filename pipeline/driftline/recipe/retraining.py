"""The `retrain` section of a recipe. docs/operations.md describes a cycle."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from driftline.spec import Spec


class FurtherSet(BaseModel):
    """Its other keys replace those of `evaluate`, and are validated there."""

    model_config = ConfigDict(frozen=True, extra="allow", allow_inf_nan=False)

    max_drop: float = Field(default=0.02, ge=0)

    @model_validator(mode="before")
    @classmethod
    def _a_name_is_the_source(cls, given: Any) -> Any:
        return {"tasks": given} if isinstance(given, str) else given


class RetrainSpec(Spec):
    start_from: Literal["base", "champion"] = "base"
    min_gain: float = 0.0
    max_cut_off: float | None = Field(default=None, ge=0, le=1)
    max_cut_off_rise: float | None = Field(default=0.05, ge=0, le=1)
    max_length_ratio: float | None = Field(default=1.5, gt=0)
    sets: dict[str, FurtherSet] = {}
    hook: str | list[str] | None = Field(default=None, min_length=1)
    hook_timeout: float = Field(default=60, gt=0)
