"""The folders of a store that Driftline made, and no others."""

import re
from pathlib import Path

from driftline.core.errors import BadInputError
from driftline.stages import STAGES
from driftline.store.jobs import Store
from driftline.store.releases import Releases

_KEY = re.compile(r"[0-9a-f]{24}")


def artifact_folders(store: Store) -> list[Path]:
    """Finished or not."""
    if not store.root.is_dir():
        raise BadInputError(f"There is no store at {store.root}. Name one with --store.")
    folders = (
        folder for stage in (*STAGES, "attempts") for folder in store.root.glob(f"{stage}/*")
    )
    return sorted(folder for folder in folders if _KEY.fullmatch(folder.name) and folder.is_dir())


def release_folders(store: Store) -> list[Path]:
    releases = Releases(store.root)
    return [releases.folder / reference for reference in releases.references()]
