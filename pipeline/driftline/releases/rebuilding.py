"""The recipe and the command that make a release again, without their secrets."""

import json
import re
import shlex
from typing import Any

import yaml

from driftline.plan import Project
from driftline.recipe.loading import parse_overrides

_SECRET = re.compile(r"(?i)(^|[._-])(token|secret|password|api[_-]?key|authorization|headers)$")
_LEFT_OUT = ("retrain", "methods")
"""A hook may hold a secret, and the method's own settings are already in the other sections."""


def recipe(project: Project) -> str:
    settings = project.text.amended(_pins(project)).settings
    kept = {name: section for name, section in settings.items() if name not in _LEFT_OUT}
    return yaml.safe_dump(_without_secrets(kept), allow_unicode=True, sort_keys=False)


def command(project: Project, key: str, *, model: bool) -> str:
    words = ["driftline", "release", project.text.path.name, key, *(["--model"] if model else [])]
    for name, value in _without_secrets({**project.text.overrides, **_pins(project)}).items():
        if name.partition(".")[0] != "retrain":
            words += ["--set", _assignment(name, value)]
    return shlex.join(words)


def _pins(project: Project) -> dict[str, str]:
    """The commit that a branch on the Hub stood for."""
    is_used = not project.warm_start and not project.recipe.trajectories
    revision = project.pin_policy().contents.get("revision") if is_used else None
    return {"policy.revision": revision} if revision else {}


def _assignment(name: str, value: Any) -> str:
    plain = f"{name}={value}"
    if isinstance(value, str) and parse_overrides([plain]) == {name: value}:
        return plain
    return f"{name}={json.dumps(value, ensure_ascii=False)}"


def _without_secrets(settings: Any) -> Any:
    if isinstance(settings, dict):
        return {k: _without_secrets(v) for k, v in settings.items() if not _SECRET.search(str(k))}
    if isinstance(settings, list | tuple):
        return [_without_secrets(item) for item in settings]
    return settings if isinstance(settings, str | int | float | None) else str(settings)
