"""Finding a plug-in, such as a method, a scorer or an environment, by its `kind`."""

import importlib
import inspect
import pickle
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, PrivateAttr, ValidationInfo

from driftline.core.errors import one_line, suggest
from driftline.core.hashing import digest, file_digest
from driftline.core.spec import Spec, locate

_FILE_MODULE = "driftline_plugin_"


class Plugin(Spec):
    """A part whose fields are its settings. `kind` is a built-in name or `place:Class`."""

    kind: str = ""
    _source_digest: str | None = PrivateAttr(default=None)

    @property
    def is_users_own(self) -> bool:
        return self._source_digest is not None

    def identity(self) -> dict[str, Any]:
        if not self.is_users_own:
            return super().identity()
        # A user's class is known by its code, wherever the file lies.
        return super().identity() | {"kind": type(self).__name__, "source": self._source_digest}


def plugins_in(settings: Any) -> Iterator[Plugin]:
    """The plug-ins among these settings, at any depth."""
    if isinstance(settings, Plugin):
        yield settings
    if isinstance(settings, Spec):
        settings = {name: getattr(settings, name) for name in type(settings).model_fields}
    if isinstance(settings, dict | list | tuple):
        for value in settings.values() if isinstance(settings, dict) else settings:
            yield from plugins_in(value)


def by_kind(base: type[Plugin], built_in: Mapping[str, str]) -> BeforeValidator:
    """Validates a field as the subclass that it names. The first built-in is the default."""

    def validate(given: Any, info: ValidationInfo) -> Any:
        if isinstance(given, base):
            return given
        if not isinstance(given, dict | str):
            raise ValueError(f"expected a mapping such as {{kind: {next(iter(built_in))}}}")
        settings = {"kind": given} if isinstance(given, str) else given
        kind = located(str(settings.get("kind", next(iter(built_in)))), info)
        if ":" in kind and "function" in built_in and inspect.isfunction(load_member(kind)):
            return validate(settings | {"kind": "function", "function": kind}, info)
        return load_plugin(base, built_in, settings | {"kind": kind}, info.context)

    return BeforeValidator(validate)


def load_plugin(
    base: type, built_in: Mapping[str, str], settings: dict[str, Any], context: Any = None
) -> Any:
    """Validates settings as the class that their `kind` names. A file needs its whole path."""
    found = plugin_class(base, built_in, settings["kind"])
    plugin = found.model_validate(settings, context=context)
    if settings["kind"] not in built_in:
        plugin._source_digest = file_digest(Path(inspect.getfile(found)))
    return plugin


def plugin_class(base: type, built_in: Mapping[str, str], kind: str) -> type[Any]:
    """Raises ValueError unless `kind` names a complete subclass of `base`."""
    if kind not in built_in and ":" not in kind:
        raise ValueError(
            f"unknown kind '{kind}'. {suggest(kind, built_in)} "
            "Name a class of your own as module:Class or file.py:Class."
        )
    found, (place, _, name) = load_member(built_in.get(kind, kind)), kind.rpartition(":")
    if not (isinstance(found, type) and issubclass(found, base)):
        public = "Verifier" if base.__name__ == "Scorer" else base.__name__
        raise ValueError(f"{place} has no class {name} that extends driftline.{public}")
    if inspect.isabstract(found):
        raise ValueError(
            f"{name} must define {', '.join(sorted(vars(found)['__abstractmethods__']))}"
        )
    return found


def located(name: str, info: ValidationInfo) -> str:
    """`file.py:member` with the file's whole path. Any other name stays as it is."""
    place, _, member = name.rpartition(":")
    return f"{locate(place, info) or place}:{member}" if place.endswith(".py") else name


def _locate_function(written: str, info: ValidationInfo) -> str:
    if ":" not in written:
        raise ValueError(f"expected file.py:function or module:function, not '{written}'")
    return located(written, info)


FunctionName = Annotated[str, AfterValidator(_locate_function)]
"""A setting that names a user's function."""


def member_identity(name: str) -> list[str]:
    """What a key holds of `file.py:member` or `module:member`. A file is known by its contents."""
    place, _, member = name.rpartition(":")
    return [file_digest(Path(place)) if Path(place).is_file() else place, member]


def load_member(name: str) -> Any:
    """What `module:member` or `file.py:member` names, or None if the module lacks it."""
    place, _, member = name.rpartition(":")
    try:
        module = _run_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
    except Exception as error:
        raise ValueError(f"cannot import {place} ({one_line(error)})") from error
    return getattr(module, member, None)


class PluginPickler(pickle.Pickler):
    """Pickles the classes and functions of a user's file by its path, for a fresh process."""

    def reducer_override(self, member: Any) -> Any:
        is_named = isinstance(member, type) or inspect.isfunction(member)
        if not (is_named and member.__module__.startswith(_FILE_MODULE)):
            return NotImplemented
        return load_member, (f"{sys.modules[member.__module__].__file__}:{member.__qualname__}",)


def _run_file(path: Path) -> ModuleType:
    name = f"{_FILE_MODULE}{digest(str(path), file_digest(path))}"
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
