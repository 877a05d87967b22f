"""The verbs on releases, and on the store as a whole."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from driftline.api.arguments import Location, Overrides, in_store, opened
from driftline.core.errors import BadInputError
from driftline.executor.runner import Runner
from driftline.releases import copying, making
from driftline.releases.ancestry import Ancestor, ancestry
from driftline.releases.difference import Difference, difference
from driftline.releases.upkeep import collecting, verifying
from driftline.store.artifacts import Artifact
from driftline.store.files import write_text
from driftline.store.jobs import Store
from driftline.store.manifests import MANIFEST
from driftline.store.releases import CARD, LATEST, Releases, is_reference, release_in


@dataclass(frozen=True)
class Release:
    name: str
    """The full name, as name@version."""
    path: Path
    card: Path


def release(
    recipe: Location,
    name: str | None = None,
    *,
    model: bool = False,
    cards: Location = "data_cards",
    overrides: Overrides = None,
    store: Location | None = None,
) -> Release:
    """Releases the recipe's data set, or its model, after running the stages that are missing."""
    with opened(recipe, overrides, store) as project:
        made = making.release(Runner(project), name, model=model)
        card = Path(cards) / f"{made.manifest.key}.md"
        write_text(card, (made.path / CARD).read_text("utf-8"))
        return Release(made.manifest.key, made.path, card)


def push(name: str, url: Location, *, store: Location | None = None) -> str:
    """Copies a release to a folder, an fsspec URL or the Hub, and returns the copy's address."""
    with in_store(store) as root:
        return copying.push(_release(name, root), str(url))


def pull(name: str, url: Location, *, store: Location | None = None) -> Release:
    """Copies a release into the store, or repairs the copy that is there."""
    with in_store(store) as root:
        pulled = copying.pull(name, str(url), root)
        return Release(pulled.manifest.key, pulled.path, pulled.path / CARD)


def lineage(
    target: Location, *, overrides: Overrides = None, store: Location | None = None
) -> list[Ancestor]:
    """Traces a release, an artifact's folder, or a recipe's model or data, back to its tasks."""
    with in_store(store) as root:
        if Path(target).is_file():
            with opened(target, overrides, root) as project:
                found = next(iter(project.artifacts("train")[::-1]), None)
        elif Path(target).is_dir():
            found = Artifact.open(Path(target).resolve())
            if found and found.path.match(found.manifest.name):  # it lies in a store
                root = found.path.parents[1]
        else:
            found = _release(str(target), root)
        if found is None:
            raise BadInputError(f"{target} has no finished artifact. Run its recipe first.")
        return ancestry(found, root)


def diff(first: Location, second: Location, *, store: Location | None = None) -> Difference:
    """The settings, figures and rows that differ between two releases."""
    with in_store(store) as root:
        return difference(_release(str(first), root), _release(str(second), root), root)


def verify(
    targets: Location | Sequence[Location] = (),
    *,
    overrides: Overrides = None,
    store: Location | None = None,
) -> verifying.Verification:
    """Checks releases, folders and recipes, or the whole store. Damage is returned, not raised."""
    named = [targets] if isinstance(targets, str | PathLike) else targets
    with in_store(store) as root:
        folders = [folder for target in named for folder in _folders(target, overrides, root)]
        if not named:
            folders = collecting.artifact_folders(Store(root)) + Releases(root).folders()
        return verifying.verify(list(dict.fromkeys(folders)))


def gc(
    *, dry_run: bool = False, keep_runs: bool = True, store: Location | None = None
) -> collecting.Collection:
    """Removes what no release, running command or, with `keep_runs`, recipe's latest run needs."""
    with in_store(store) as root:
        return collecting.collect(Store(root), dry_run=dry_run, keep_runs=keep_runs)


def _release(name: str, root: Path) -> Artifact:
    if found := release_in(Path(name)):
        return found
    if not is_reference(name):
        raise BadInputError(
            f"'{name}' is neither a release's folder nor name@version, as in sums@{LATEST}."
        )
    return Releases(root).find(name)


def _folders(target: Location, overrides: Overrides, root: Path) -> list[Path]:
    path = Path(target)
    if path.is_file():
        with opened(target, overrides, root) as project:
            return [step.artifact.path for step in project.steps() if step.artifact]
    if not path.is_dir():
        if is_reference(str(target)) and (stored := Releases(root).folder / target).is_dir():
            return [stored]  # unopened, so that a damaged manifest is reported and not raised
        return [_release(str(target), root).path]
    if not (path / MANIFEST).exists():
        raise BadInputError(
            f"{path} has no {MANIFEST}. To verify a whole store, give it to --store."
        )
    return [path.resolve()]
