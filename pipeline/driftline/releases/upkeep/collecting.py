"""`driftline gc`: removes the artifacts that nothing needs any more."""

import re
import shutil
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from driftline.core.errors import BadInputError
from driftline.stages import STAGES
from driftline.store.artifacts import Artifact, DamageError
from driftline.store.claims import claimed, clear_lapsed_claims, in_latest_runs, sweep_lock
from driftline.store.jobs import Store
from driftline.store.locks import is_locked, locked, locked_if_free
from driftline.store.manifests import MANIFEST
from driftline.store.releases import Releases

_KEY = re.compile(r"[0-9a-f]{24}")


@dataclass(frozen=True)
class Collection:
    removed: list[Path]
    """After a dry run, the folders that would be removed."""
    freed: int
    """The disk space that this frees, in bytes."""
    dry_run: bool

    def __str__(self) -> str:
        verb = "Would remove" if self.dry_run else "Removed"
        total = f"{verb} {len(self.removed):,} folder(s), and {self.freed / 1e6:,.1f} MB."
        return "\n".join([*map(str, self.removed), total])


def artifact_folders(store: Store) -> list[Path]:
    """Every artifact's folder, finished or not, and no folder that Driftline did not make."""
    if not store.root.is_dir():
        raise BadInputError(f"There is no store at {store.root}. Name one with --store.")
    folders = (
        f for stage in (*STAGES, "attempts", "benchmark") for f in store.root.glob(f"{stage}/*")
    )
    return sorted(folder for folder in folders if _KEY.fullmatch(folder.name) and folder.is_dir())


def collect(store: Store, *, dry_run: bool, keep_runs: bool) -> Collection:
    trash = store.root / ".trash"
    artifact_folders(store)  # raises if there is no store, before the lock would create one
    with locked(sweep_lock(store)):
        garbage = list(_garbage(store, keep_runs))
        freed = _bytes_held_only_by(folder for folder, _ in garbage)
        if dry_run:
            return Collection([folder for folder, _ in garbage], freed, dry_run)
        trash.mkdir(exist_ok=True)
        removed = []
        for folder, lock in garbage:
            # One rename, so that no reader and no crash finds half an artifact.
            with locked_if_free(lock) as is_ours:
                if is_ours and folder.exists():
                    folder.rename(trash / uuid.uuid4().hex)
                    removed.append(folder)
        clear_lapsed_claims(store)
    for folder in list(trash.iterdir()):
        shutil.rmtree(folder, ignore_errors=True)  # another gc may be at it too
    return Collection(removed, freed, dry_run)


def _garbage(store: Store, keep_runs: bool) -> Iterator[tuple[Path, Path]]:
    """Yields each folder that nothing needs, with the lock that its writer would hold."""
    folders, releases = artifact_folders(store), Releases(store.root)
    for release in releases.folders():
        releases.find(release.name)  # raises without a manifest, as its inputs are then unknown
    roots = [*releases.folders(), *(f for f in folders if is_locked(store.lock(f.name)))]
    for name in (*claimed(store), *(in_latest_runs(store) if keep_runs else ())):
        if name.startswith("families/"):
            members = {member.name for member in store.root.glob(f"{name}/*")}
            roots += [folder for folder in folders if folder.name in members]
        else:
            roots.append(store.root / name)
    needed = _with_ancestors(store, roots)
    for folder in folders:
        if folder not in needed:
            with suppress(DamageError):
                Artifact.open(folder)  # raises on a newer store format
            yield folder, store.lock(folder.name)
        elif (folder / MANIFEST).exists() and (folder / "scratch").is_dir():
            yield folder / "scratch", store.lock(folder.name)
    for staging in releases.folder.glob(".*@*"):
        if not is_locked(lock := releases.lock(staging.name[1:].partition("@")[0])):
            yield staging, lock


def _with_ancestors(store: Store, roots: list[Path]) -> set[Path]:
    needed: set[Path] = set()
    while roots:
        if (folder := roots.pop()) not in needed:
            needed.add(folder)
            artifact = Artifact.open(folder)
            links = artifact.manifest.inputs.values() if artifact else ()
            roots += [store.root / link["stage"] / link["key"] for link in links]
    return needed


def _bytes_held_only_by(folders: Iterable[Path]) -> int:
    """The bytes that removing these folders frees. Weights hard-linked to a release stay."""
    stats = [file.stat() for folder in folders for file in folder.rglob("*") if file.is_file()]
    links = Counter(stat.st_ino for stat in stats)
    return sum({s.st_ino: s.st_size for s in stats if links[s.st_ino] == s.st_nlink}.values())
