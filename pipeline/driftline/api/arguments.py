"""Turns a caller's arguments into a store and a project."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from driftline.core.errors import BadInputError
from driftline.executor.plan import Project
from driftline.executor.worker import storage_failure
from driftline.recipe.loading import RecipeText

Location = str | os.PathLike[str]
Overrides = Mapping[str, Any] | None


@contextmanager
def in_store(store: Location | None) -> Iterator[Path]:
    """Yields the store's folder, and turns file system errors into messages for the user."""
    root = Path(store or os.environ.get("DRIFTLINE_STORE") or "artifacts").expanduser().absolute()
    if root.is_file():
        raise BadInputError(f"The store {root} is a file. Give --store a folder.")
    try:
        yield root
    except OSError as error:
        raise storage_failure(error) from error


@contextmanager
def opened(recipe: Location, overrides: Overrides, store: Location | None) -> Iterator[Project]:
    with in_store(store) as root:
        yield Project(RecipeText.read(Path(recipe), overrides or {}), root)
