"""Finding an environment, verifier or sampler by its `kind`."""

import importlib
import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import BeforeValidator, PrivateAttr, ValidationInfo

from driftline.errors import one_line, suggest
from driftline.hashing import digest, file_digest
from driftline.spec import Spec, locate


class Plugin(Spec):
    """A part whose fields are its settings. `kind` is a built-in name or `place:Class`."""

    kind: str = ""
    _source_digest: str | None = PrivateAttr(default=None)

    def identity(self) -> dict[str, Any]:
        if self._source_digest is None:
            return super().identity()
        # A user's class is known by its code, wherever the file lies.
        return super().identity() | {"kind": type(self).__name__, "source": self._source_digest}


def by_kind(base: type[Plugin], built_in: Mapping[str, str]) -> BeforeValidator:
    """Validates a field as the subclass that it names. The first built-in is the default."""

    def validate(given: Any, info: ValidationInfo) -> Any:
        if isinstance(given, base):
            return given
        if not isinstance(given, dict | str):
            raise ValueError(f"expected a mapping such as {{kind: {next(iter(built_in))}}}")
        settings = {"kind": given} if isinstance(given, str) else given
        kind = str(settings.get("kind", next(iter(built_in))))
        place, colon, name = built_in.get(kind, kind).rpartition(":")
        if not colon:
            raise ValueError(
                f"unknown kind '{kind}'. {suggest(kind, built_in)} "
                "Name a class of your own as module:Class or file.py:Class."
            )
        if place.endswith(".py"):
            place = str(locate(place, info) or place)
            kind = f"{place}:{name}"
        found = _load_class(place, name, base)
        plugin = found.model_validate(settings | {"kind": kind}, context=info.context)
        if kind not in built_in:
            plugin._source_digest = file_digest(Path(inspect.getfile(found)))
        return plugin

    return BeforeValidator(validate)


def _load_class(place: str, name: str, base: type[Plugin]) -> type[Plugin]:
    try:
        module = _run_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
    except Exception as error:
        raise ValueError(f"cannot import {place} ({one_line(error)})") from error
    found = getattr(module, name, None)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ValueError(f"{place} has no class {name} that extends driftline.{base.__name__}")
    if inspect.isabstract(found):
        raise ValueError(f"{name} must define {', '.join(sorted(found.__abstractmethods__))}")
    return found


def _run_file(path: Path) -> ModuleType:
    name = f"driftline_plugin_{digest(str(path), file_digest(path))}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            # Not through importlib: its bytecode cache misses an edit made within a second.
            exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
