"""Slices of the quickstart. A smaller `count` of its generator only leaves out later tasks."""

from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from driftline.core.records import Split, Task
from driftline.executor.plan import Project
from driftline.recipe.loading import RecipeText
from driftline.store.rows import read_tasks

RECIPE = Path(str(resources.files("driftline") / "recipes" / "quickstart.yaml"))
STORE = Path("build/bench-store")


def project(overrides: Mapping[str, Any]) -> Project:
    return Project(RecipeText.read(RECIPE, overrides), STORE)


def tasks_of(sliced: Project, *splits: Split) -> list[Task]:
    return read_tasks(sliced.store.build(sliced.tasks_job), *splits)
