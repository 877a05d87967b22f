"""The base of all settings, and the line between those that are hashed and those that are not."""

import glob
from pathlib import Path
from typing import Any, Final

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

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if given is None:  # a YAML section with every line commented out
            return {}
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given if isinstance(given, dict) else ():
            if key not in known:
                context = {"key": str(key), "hint": suggest(str(key), known)}
                raise PydanticCustomError("unknown_key", "unknown key. {hint}", context)
        return given

    def identity(self) -> dict[str, Any]:
        """All that changes a result, as JSON values. Runtime fields are left out at any depth."""
        return {
            name: _identity(getattr(self, name))
            for name, field in type(self).model_fields.items()
            if RUNTIME not in field.metadata
            if IF_SET not in field.metadata or getattr(self, name) != field.default
        }


def _identity(value: Any) -> Any:
    if isinstance(value, Spec):
        return value.identity()
    if isinstance(value, dict):
        return {key: _identity(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_identity(item) for item in value]
    return to_jsonable_python(value)


def locate(written: str, info: ValidationInfo) -> Path | None:
    """The absolute form of a path or glob, looked for beside the recipe and then from here."""
    pattern = str(Path(written).expanduser())
    for folder in ((info.context or {}).get("folder", Path.cwd()), Path.cwd()):
        path: Path = (folder / pattern).absolute()
        if path.exists() or glob.glob(pattern, root_dir=folder, recursive=True):  # noqa: PTH207
            return path
    return None
