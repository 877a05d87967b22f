"""The base of all settings, and the line between those that are hashed and those that are not."""

import glob
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Final, Self

from pydantic import BaseModel, ConfigDict, ValidationInfo, model_validator
from pydantic_core import PydanticCustomError, to_jsonable_python

from driftline.core.errors import suggest

RUNTIME: Final = "runtime"
"""Marks a field, as `Annotated[int, RUNTIME]`, that says where or how fast a stage runs."""
IF_SET: Final = "if set"
"""Marks a field that came after a release. At its default it is not hashed, so old keys hold."""


class Spec(BaseModel):
    """Frozen plain data that refuses unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )

    shorthand: ClassVar[str | None] = None
    """The key that a single value stands for, where a recipe gives one in place of the section."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if given is None:  # a YAML section with every line commented out
            return {}
        if cls.shorthand and isinstance(given, str | int | float):
            return {cls.shorthand: given}
        if isinstance(given, dict):
            refuse_unknown(given, [field.alias or name for name, field in cls.model_fields.items()])
        return given

    def with_defaults(self, **defaults: object) -> Self:
        """A copy with these values, except where the user has set their own."""
        unset = defaults.keys() - self.model_fields_set
        return self.model_copy(update={name: defaults[name] for name in unset})

    def identity(self) -> dict[str, Any]:
        """All that changes a result, as JSON values. Runtime fields are left out at any depth."""
        return {
            name: _identity(getattr(self, name))
            for name, field in type(self).model_fields.items()
            if RUNTIME not in field.metadata
            if IF_SET not in field.metadata or getattr(self, name) != field.default
        }


def problem_at(key: str, message: str) -> PydanticCustomError:
    """An error that a section's validator raises about one of its keys."""
    return PydanticCustomError("at_key", "{message}", {"key": key, "message": message})


def refuse_unknown(keys: Iterable[Any], known: Sequence[str]) -> None:
    for key in keys:
        if key not in known:
            raise problem_at(str(key), f"unknown key. {suggest(str(key), known)}")


def _identity(value: Any) -> Any:
    if isinstance(value, Spec):
        return value.identity()
    if isinstance(value, dict):
        return {key: _identity(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_identity(item) for item in value]
    return to_jsonable_python(value)


def recipe_folder(info: ValidationInfo) -> Path:
    return Path((info.context or {}).get("folder", Path.cwd()))


def locate(written: str, info: ValidationInfo) -> Path | None:
    """The absolute form of a path or glob, looked for beside the recipe and then from here."""
    pattern = str(Path(written).expanduser())
    for folder in (recipe_folder(info), Path.cwd()):
        path: Path = (folder / pattern).absolute()
        if path.exists() or glob.glob(pattern, root_dir=folder, recursive=True):  # noqa: PTH207
            return path
    return None


def locate_file(written: str, info: ValidationInfo) -> Path:
    if (file := locate(written, info)) is None or not file.is_file():
        raise ValueError(f"there is no file at '{written}'")
    return file
