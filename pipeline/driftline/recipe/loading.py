"""Reads a recipe file, applies overrides, and validates the settings."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from driftline.core import secrets
from driftline.core.errors import BadInputError
from driftline.core.spec import Spec
from driftline.recipe.consistency import first_problem
from driftline.recipe.sections import Recipe
from driftline.recipe.training import DEFAULT_METHOD
from driftline.recipe.yaml_loader import Loader
from driftline.sources.text import read_text

Settings = TypeVar("Settings", bound=Spec)

_SHORT_FOR = {
    **dict.fromkeys(("environment", "verifier", "sampler", "branching", "rule"), "kind"),
    **dict.fromkeys(("rewrite", "variants"), "kind"),
    **dict.fromkeys(("trajectories", "tasks"), "source"),
    "reward": "preset",
    "rounds": "count",
    "credit": "rule",
    **dict.fromkeys(("partner", "writer"), "model"),
    "corpus": "files",
}
"""The key that a section's shorthand sets: `rounds: 2` means `rounds: {count: 2}`."""
_ENTRIES_SHORT_FOR = {
    "scorers": "kind",
    "terms": "weight",
    "sets": "tasks",
    "mix": "source",
    "benchmarks": "task",
}


@dataclass(frozen=True)
class RecipeText:
    """A recipe as plain data. Worker processes get this, so a later edit cannot reach a run."""

    path: Path
    settings: dict[str, Any]
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """Already applied to `settings`."""

    @classmethod
    def read(cls, path: Path, overrides: Mapping[str, Any]) -> "RecipeText":
        try:
            # One chunk is enough, since a full one is already over the loader's limit.
            settings = yaml.load(next(read_text(path), ""), Loader)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise BadInputError(
                f"Cannot read the recipe {path} ({cause}). `driftline init` writes one."
            ) from error
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            raise BadInputError(
                f"{path}{f', line {mark.line + 1}' if mark else ''}: not valid YAML "
                f"({getattr(error, 'problem', error)}). Check the indentation, and quote text that "
                "holds braces, a colon or a question mark."
            ) from error
        if not isinstance(settings, dict):
            raise BadInputError(f"{path} holds no settings. `driftline init` writes an example.")
        text = cls(path.absolute(), settings).amended(overrides)
        if own := _settings_of_the_method(text.settings, path):
            _amend(text.settings, [], own)
            text = text.amended(overrides)  # again, since they beat the method's settings
        return text

    def amended(self, overrides: Mapping[str, Any]) -> "RecipeText":
        secrets.remember([self.settings, overrides])
        settings = dict(self.settings)
        for key, value in overrides.items():
            _assign(settings, key.split("."), value)
        return RecipeText(self.path, settings, {**self.overrides, **overrides})

    def validate(self, store: Path | None = None) -> Recipe:
        """`store` is where releases are looked for."""
        recipe = self._validated(Recipe, self.settings, store)
        if problem := first_problem(recipe):
            raise BadInputError(f"{self.path.name}: {problem}")
        return recipe

    def part(self, kind: type[Settings]) -> Settings:
        """Validates only the sections that `kind` has, so that errors in others do not matter."""
        sections = {
            name: self.settings[name] for name in kind.model_fields if name in self.settings
        }
        return self._validated(kind, sections, None)

    def _validated(
        self, kind: type[Settings], settings: dict[str, Any], store: Path | None
    ) -> Settings:
        secrets.remember(self.settings)
        context = {"folder": self.path.parent, "store": store}
        try:
            return kind.model_validate(settings, context=context)
        except ValidationError as error:
            problems = "\n".join(f"{self.path.name}: {_explain(e)}" for e in error.errors())
            raise BadInputError(problems) from error


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Reads `a.b=value` strings. A value is YAML if it is a number, list or the like, else text."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            secrets.remember(assignment)
            raise BadInputError(f"--set {assignment}: expected KEY=VALUE, as in weigh.beta=0.2")
        overrides[key.strip()] = _parse_value(text)
    return overrides


def parse_grid(assignments: Iterable[str]) -> dict[str, list[Any]]:
    """Reads `a.b=1,2` strings. A comma in brackets or quotes belongs to its value."""
    grid: dict[str, list[Any]] = {}
    for assignment in assignments:
        secrets.remember(assignment)
        key, _, text = map(str.strip, assignment.partition("="))
        try:
            entries = getattr(yaml.compose(listed := f"[{text}]", Loader), "value", [])
        except yaml.YAMLError:
            entries = []
        if not (key and entries):
            raise BadInputError(
                f"--grid {assignment}: expected KEY=A,B, as in weigh.beta=0.1,0.3. Quote a value "
                "that holds a comma or braces."
            )
        written = (listed[entry.start_mark.index : entry.end_mark.index] for entry in entries)
        grid.setdefault(key, []).extend(map(_parse_value, written))
    return grid


def _parse_value(text: str) -> Any:
    try:
        value = yaml.load(text, Loader)
    except yaml.YAMLError:
        return text
    if isinstance(value, dict | list | str):
        is_template = isinstance(value, dict) and value and ":" not in text
        return value if text.lstrip()[:1] in "{['\"" and not is_template else text
    return text if not text or "#" in text else value


def _settings_of_the_method(settings: dict[str, Any], path: Path) -> dict[str, Any]:
    """The `methods` entry of the chosen method. A malformed one is left to validation."""
    train, methods = settings.get("train"), settings.get("methods")
    method = train.get("method") if isinstance(train, dict) else None
    # A method's file may be spelt in several ways, such as ./mine.py and mine.py.
    entries = methods.items() if isinstance(methods, dict) else ()
    by_place = {(path.parent / str(name)).resolve(): entry for name, entry in entries}
    own = by_place.get((path.parent / str(method or DEFAULT_METHOD)).resolve())
    match own:
        case {"methods": _} | {"train": {"method": _}}:
            raise BadInputError(f"{path.name}: methods: a method's settings cannot choose a method")
    return own if isinstance(own, dict) else {}


def _amend(settings: dict[str, Any], place: list[str], changes: dict[str, Any]) -> None:
    """Merges `changes` into `settings` at any depth. A section with a `kind` is replaced whole."""
    for key, value in changes.items():
        if isinstance(value, dict) and value and "kind" not in value:
            _amend(settings, [*place, key], value)
        elif place or value not in (None, {}):  # an empty section changes nothing
            _assign(settings, [*place, key], value)


def _assign(settings: dict[str, Any], place: list[str], value: Any) -> None:
    if place == ["rounds"] and isinstance(value, int):  # the section's other settings stay
        place = ["rounds", "count"]
    *sections, name = place
    for number, (parent, section) in enumerate(pairwise(["", *sections]), start=1):
        inner = settings.get(section)
        if (
            isinstance(inner, list)
            and place[number].isdecimal()
            and int(place[number]) < len(inner)
        ):
            holder = {section: {str(n): entry for n, entry in enumerate(inner)}}
            _assign(holder, place[number - 1 :], value)
            settings[section] = list(holder[section].values())
            return
        if isinstance(inner, str | int | float) and (
            key := _SHORT_FOR.get(section) or _ENTRIES_SHORT_FOR.get(parent)
        ):
            inner = {key: inner}
        if not isinstance(inner, dict | None):
            key = ".".join(map(str, place))
            raise BadInputError(f"Cannot set {key}: {section} is {inner!r}. Set all of it at once.")
        settings[section] = dict(inner or {})  # a copy, since a YAML anchor may share it
        settings = settings[section]
    settings[name] = copy.deepcopy(value)


def _explain(error: ErrorDetails) -> str:
    place = [str(part) for part in error["loc"]]
    given, message = error["input"], error["msg"].removeprefix("Value error, ")
    if error["type"] == "at_key":
        place.append(error["ctx"]["key"])
    elif error["type"] == "missing":
        message = "this setting is required"
    elif error["type"] == "string_type" and isinstance(given, dict):
        message = 'expected text. Put a template in quotes, as in "{question}"'
    elif error["type"] == "model_type":
        message = f"expected a section of settings, not {given!r}"
    elif error["type"] != "value_error":
        message = f"{message}, not {given!r}"
    return f"{'.'.join(place)}: {message}" if place else message
