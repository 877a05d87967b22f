"""The recipe and the command that rebuild a release, with secrets redacted."""

import json
import shlex
from typing import Any

import yaml

from driftline.core.secrets import redacted
from driftline.core.tables import flattened
from driftline.executor.plan import Project
from driftline.recipe.loading import parse_overrides
from driftline.store.releases import LATEST, Releases, is_reference

_LEFT_OUT = ("retrain", "methods")
"""Sections that a rebuild does not need: the method's settings are merged into the others."""


def recipe(project: Project) -> str:
    settings = project.text.amended(_pins(project)).settings
    kept = {name: section for name, section in settings.items() if name not in _LEFT_OUT}
    return yaml.safe_dump(_as_plain(kept), allow_unicode=True, sort_keys=False)


def command(project: Project, key: str, *, model: bool) -> str:
    words = ["driftline", "release", project.text.path.name, key, *(["--model"] if model else [])]
    for name, value in _as_plain({**project.text.overrides, **_pins(project)}).items():
        if name.partition(".")[0] != "retrain":
            words += ["--set", _assignment(name, value)]
    return shlex.join(words)


def _as_plain(settings: Any) -> Any:
    """An override from Python may be a path or the like, which YAML has no type for."""
    return redacted(json.loads(json.dumps(settings, default=str)))


def _pins(project: Project) -> dict[str, str]:
    """Overrides that pin each Hub branch and `@latest` to what it means now."""
    releases, pins = Releases(project.store.root), {}
    for name, value in flattened(project.text.settings):
        is_moving = isinstance(value, str) and is_reference(value) and value.endswith(f"@{LATEST}")
        if is_moving and not name.startswith(_LEFT_OUT):
            pins[name] = releases.newest(value.partition("@")[0]) or value
    has_sampled = not project.warm_start and not project.recipe.trajectories
    if has_sampled and (revision := project.pin_policy().contents.get("revision")):
        pins["policy.revision"] = revision
    return pins


def _assignment(name: str, value: Any) -> str:
    plain = f"{name}={value}"
    if isinstance(value, str) and parse_overrides([plain]) == {name: value}:
        return plain
    return f"{name}={json.dumps(value, ensure_ascii=False)}"
