"""The settings that say which model a judge or an environment asks, and where."""

from typing import Annotated, Any, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from driftline.core.spec import RUNTIME, Spec
from driftline.models.endpoint import EndpointSettings
from driftline.models.policy import Policy, PolicySpec, model_location
from driftline.models.samplers import AnySampler
from driftline.scorers.base import Scorer
from driftline.store.lookups import Lookups


class NamedModel(Spec):
    # Locations are not hashed: `model_identity` stands in for them.
    model: Annotated[str, RUNTIME] = Field(min_length=1)
    revision: Annotated[str | None, RUNTIME] = None
    trust_remote_code: Annotated[bool, RUNTIME] = False
    max_context: int | None = Field(default=None, gt=1)

    @field_validator("model")
    @classmethod
    def _locate(cls, written: str, info: ValidationInfo) -> str:
        return written if info.data.get("base_url") else model_location(written, info)

    @property
    def setting(self) -> str:
        """How error messages refer to this model."""
        return "The partner's model"

    def pinned(self, lookups: Lookups) -> Policy:
        spec = PolicySpec.model_construct(**self.model_dump(include=set(PolicySpec.model_fields)))
        return Policy.pin(spec, lookups, self.setting)

    def model_identity(self, lookups: Lookups) -> Any:
        return self.pinned(lookups).contents

    def pinned_identity(self, lookups: Lookups) -> dict[str, Any]:
        """The settings, with the weights in place of their location."""
        return self.identity() | {"model": self.model_identity(lookups)}

    def check_setup(self, lookups: Lookups) -> None:
        self.pinned(lookups)


class ChatModel(NamedModel, EndpointSettings):  # in this order, `base_url` is validated first
    temperature: float = Field(default=0.0, ge=0, le=2)
    max_tokens: int = Field(default=1024, ge=1)
    sampler: AnySampler = Field(default="auto", validate_default=True)

    @model_validator(mode="after")
    def _is_in_one_place(self) -> Self:
        hosted = {"sampler", "trust_remote_code", "max_context"}
        remote = EndpointSettings.model_fields.keys() - {"base_url"}
        for name in sorted(self.model_fields_set & (hosted if self.base_url else remote)):
            place = "on our own sampler. Remove it or" if self.base_url else "at an endpoint. Add"
            raise ValueError(f"{name} is for a {self.role} {place} base_url")
        return self

    @property
    def gpus(self) -> int:
        """How many GPUs the model takes in our process. 0 if it is served elsewhere."""
        return 0 if self.base_url else self.sampler.gpus_per_replica

    def with_gpu_share(self, share: float) -> Self:
        return self.model_copy(update={"sampler": self.sampler.with_gpu_share(share)})

    def model_identity(self, lookups: Lookups) -> Any:
        """Identifies the weights. At an endpoint, only their name and revision are known."""
        return [self.model, self.revision] if self.base_url else super().model_identity(lookups)

    def check_setup(self, lookups: Lookups) -> None:
        if not self.base_url:
            self.sampler.check(self.pinned(lookups))


class ModelScorer(NamedModel, Scorer):
    @property
    def setting(self) -> str:
        return f"The {self.kind} scorer's model"

    @property
    def holds_model(self) -> bool:
        return True

    def contents(self, lookups: Lookups) -> dict[str, Any]:
        return super().contents(lookups) | {"model": self.model_identity(lookups)}
