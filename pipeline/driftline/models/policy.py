"""The `policy` section of a recipe, and pinning it to an exact version of the model's files."""

import datetime
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, ValidationInfo, field_validator, model_validator

from driftline.core.errors import BadInputError, one_line
from driftline.core.hashing import digest
from driftline.core.spec import RUNTIME, Spec, locate
from driftline.models.stand_ins import STAND_INS, StandIn
from driftline.store.artifacts import Artifact
from driftline.store.lookups import Lookups
from driftline.store.manifests import MANIFEST
from driftline.store.releases import is_model, release_from_setting, release_in

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_RECIPE_SUFFIXES = (".yaml", ".yml")
_MODEL_FILES = {".safetensors", ".bin", ".json", ".jinja", ".model", ".txt", ".tiktoken", ".py"}


def model_location(written: str, info: ValidationInfo) -> str:
    """Resolves a model's name in a recipe to a Hub name or the absolute path of a folder."""
    if release := release_from_setting(written, info):
        if not is_model(release):
            raise ValueError(f"{written} is a data set. `driftline release --model` makes a model")
        return str(release.path)
    folder = locate(written, info)
    if folder is None and (_HUB_NAME.fullmatch(written) or STAND_INS.get() is not None):
        return written
    if folder is None or not folder.is_dir():
        raise ValueError(f"'{written}' is no folder, release, or Hub name such as owner/model")
    if not (folder / "config.json").is_file():
        raise ValueError(
            f"{folder} has no config.json. Name a folder written by save_pretrained; "
            "a LoRA adapter goes in policy.adapter, with its base here"
        )
    return str(folder)


PINNED = ("weights", "model", "revision", "adapter")
"""The keys that `Policy.contents` may have."""


class PolicySpec(Spec):
    # Locations are not hashed: `Policy.contents` stands in for them.
    model: Annotated[str, RUNTIME] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    revision: Annotated[str | None, RUNTIME] = None
    adapter: Annotated[str | None, RUNTIME] = None
    trust_remote_code: Annotated[bool, RUNTIME] = False
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    max_context: int | None = Field(default=None, gt=1)
    chat_template: str | None = None
    template_args: dict[str, JsonValue] = {}
    template_date: datetime.date = datetime.date(2026, 1, 1)

    @property
    def recipe(self) -> Path | None:
        """The recipe whose trained model this is, if `model` names one."""
        return Path(self.model) if self.model.endswith(_RECIPE_SUFFIXES) else None

    @model_validator(mode="after")
    def _check_recipe_model(self) -> Self:
        if self.recipe and (self.adapter or self.revision):
            raise ValueError("a recipe's model is whole as it is. Remove adapter and revision")
        return self

    @field_validator("model")
    @classmethod
    def _locate_model(cls, written: str, info: ValidationInfo) -> str:
        if not written.endswith(_RECIPE_SUFFIXES):
            return model_location(written, info)
        if (recipe := locate(written, info)) is None:
            raise ValueError(f"there is no recipe at '{written}'")
        return str(recipe)

    @field_validator("adapter")
    @classmethod
    def _locate_adapter(cls, written: str | None, info: ValidationInfo) -> str | None:
        if written is None:
            return None
        folder = locate(written, info)
        if folder is None and STAND_INS.get() is not None:
            return written
        if folder is None or not (folder / "adapter_config.json").is_file():
            raise ValueError(f"'{written}' is not a folder that holds an adapter_config.json")
        return str(folder)

    @field_validator("chat_template")
    @classmethod
    def _read_template(cls, written: str | None, info: ValidationInfo) -> str | None:
        if written is None or "{" in written:
            return written
        file = locate(written, info)
        if file is None or not file.is_file():
            raise ValueError(f"'{written}' is neither a Jinja template nor a file that holds one")
        return file.read_text(encoding="utf-8-sig")


@dataclass(frozen=True)
class Policy:
    """A policy whose weights are pinned, to a Hub commit or by digest."""

    spec: PolicySpec
    contents: dict[str, str]
    inputs: dict[str, Artifact] = field(default_factory=dict)
    """The artifact that holds the weights, if any. Jobs add it to their own inputs."""
    setting: str = "policy.model"
    """The recipe key that named the model, for error messages."""
    rounds_to_nearest: bool = False
    """Rounds to nearest, not stochastically, to match stored values that were computed so."""

    @staticmethod
    def needs_the_hub(spec: PolicySpec, lookups: Lookups) -> bool:
        """Whether `pin` would have to contact the Hub."""
        return not Path(spec.model).is_absolute() and not lookups.knows(_commit_lookup(spec))

    @classmethod
    def pin(cls, spec: PolicySpec, lookups: Lookups, setting: str = "policy.model") -> "Policy":
        stand_ins, name = STAND_INS.get(), " with ".join(filter(None, (spec.model, spec.adapter)))
        if stand_ins is None:
            return cls._pinned(spec, lookups, setting)
        if name not in stand_ins:
            with suppress(BadInputError, FileNotFoundError):
                return cls._pinned(spec, lookups, setting)
        stand_in = stand_ins.setdefault(name, StandIn())
        moved = spec.model_copy(
            update={"model": str(stand_in.folder or Path(spec.model).absolute())}
        )
        return cls(moved, stand_in.contents, setting=setting)

    @classmethod
    def _pinned(cls, spec: PolicySpec, lookups: Lookups, setting: str) -> "Policy":
        inputs: dict[str, Artifact] = {}
        if Path(spec.model).is_absolute() and (release := release_in(Path(spec.model))):
            release.require_intact(quick=True)
            spec, inputs = _as_released(spec, release), {"policy": release}
            contents = {"weights": release.manifest.spec["weights"]}
        elif Path(spec.model).is_absolute():
            contents = {"weights": _folder_digest(Path(spec.model), lookups)}
        else:
            commit = lookups.remember(_commit_lookup(spec), lambda: _commit(spec, setting))
            spec = spec.model_copy(update={"revision": commit})
            contents = {"model": spec.model, "revision": commit}
        if spec.adapter:
            contents["adapter"] = _folder_digest(Path(spec.adapter), lookups)
        return cls(spec, contents, inputs, setting)

    def with_weights(self, folder: Path, weights_digest: str) -> "Policy":
        """This policy's settings, with the weights of a model that was trained from it."""
        moved = {"model": str(folder), "revision": None, "adapter": None}
        return Policy(self.spec.model_copy(update=moved), {"weights": weights_digest})

    def with_adapter(self, folder: Path, adapter_digest: str) -> "Policy":
        spec = self.spec.model_copy(update={"adapter": str(folder)})
        return Policy(spec, self.contents | {"adapter": adapter_digest})

    def trained_in(self, train: Artifact) -> "Policy":
        moved = self.with_weights(train.path, train.manifest.weights)
        return replace(moved, inputs={"policy": train})

    def identity(self) -> dict[str, Any]:
        return self.spec.identity() | self.contents

    def stored_config(self, lookups: Lookups) -> dict[str, Any]:
        """The model's config.json, read without transformers or the network. Empty on failure."""
        spec = self.spec
        try:
            if Path(spec.model).is_absolute():
                text = Path(spec.model, "config.json").read_text(encoding="utf-8")
            else:
                text = lookups.remember(
                    ("config", spec.model, spec.revision),
                    lambda: _hub_config(spec, local_files_only=True).read_text(encoding="utf-8"),
                )
            return dict(json.loads(text))
        except (OSError, ValueError, TypeError):  # loading will say what is wrong with it
            return {}

    def load(self, loader: Any, **options: Any) -> Any:
        """Calls `loader.from_pretrained` on the pinned files."""
        from safetensors import SafetensorError

        try:
            return loader.from_pretrained(
                self.spec.model,
                revision=self.spec.revision,
                trust_remote_code=self.spec.trust_remote_code,
                **options,
            )
        except (OSError, ValueError, ImportError, SafetensorError) as error:
            raise BadInputError(
                f"{self.setting}: {loader.__name__} cannot load {self.spec.model} "
                f"({one_line(error)}). Name a complete transformers model."
            ) from error


def _as_released(spec: PolicySpec, release: Artifact) -> PolicySpec:
    """Fills in the settings that the recipe leaves unset from those stored in a release."""
    settings = release.manifest.spec["policy"]
    trained = PolicySpec.model_validate(settings)
    return spec.with_defaults(**{name: getattr(trained, name) for name in settings})


def _folder_digest(folder: Path, lookups: Lookups) -> str:
    files = (f for f in folder.iterdir() if f.suffix in _MODEL_FILES and f.name != MANIFEST)
    return digest({file.name: lookups.file_digest(file) for file in files if file.is_file()})


def _commit_lookup(spec: PolicySpec) -> object:
    return "model", spec.model, spec.revision


def _hub_config(spec: PolicySpec, **options: Any) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(spec.model, "config.json", revision=spec.revision, **options))


def _commit(spec: PolicySpec, setting: str) -> str:
    try:
        # Unlike the Hub's API, a download also resolves offline, from the local cache.
        return _hub_config(spec).parent.name
    except Exception as error:
        raise BadInputError(
            f"{setting}: '{spec.model}' is not a folder, and the Hub did not serve it "
            f"({one_line(error)}). Check the name and its revision. "
            "A gated model needs HF_TOKEN."
        ) from error
