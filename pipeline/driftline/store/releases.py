"""Parses the names of releases, and finds and installs releases in a store."""

import re
from contextlib import AbstractContextManager, suppress
from datetime import datetime
from pathlib import Path

from pydantic import ValidationInfo

from driftline.core.errors import BadInputError, suggest
from driftline.core.hashing import digest
from driftline.core.spec import locate
from driftline.store.artifacts import RELEASE, Artifact, Damage, DamageError
from driftline.store.files import sync, write_text
from driftline.store.lineage import LINEAGE
from driftline.store.locks import locked
from driftline.store.manifests import MANIFEST

CARD = "README.md"
LATEST = "latest"
_PART = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}"
_REFERENCE = re.compile(rf"({_PART})@({_PART})")


def is_reference(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def parse_name(text: str) -> tuple[str, str | None]:
    """The two parts of `name@version`, or a name alone."""
    if not (match := re.fullmatch(rf"({_PART})(?:@({_PART}))?", text)):
        raise BadInputError(
            f"'{text}' cannot name a release. Write name@version, each part of up to 100 ASCII "
            "letters, digits, dots, hyphens and underscores, with a letter or digit first."
        )
    return match[1], match[2]


def as_name(label: str) -> str:
    """Makes a recipe's name safe for a release or a folder. Different names stay different."""
    plain = "-".join(re.findall(r"[A-Za-z0-9][A-Za-z0-9_.-]*", label))[:80]
    return label if plain == label else f"{plain or 'recipe'}-{digest(label)[:6]}"


def is_model(release: Artifact) -> bool:
    return bool(release.manifest.spec["kind"] == "model")


def release_in(folder: Path) -> Artifact | None:
    """The release in a folder, if any. Links are resolved now, as a champion's may be moved."""
    try:
        found = Artifact.open(folder.resolve())
    except DamageError:
        if (folder / LINEAGE).exists():
            raise
        return None  # another tool's manifest.json
    return found if found and found.manifest.stage == RELEASE else None


def release_from_setting(written: str, info: ValidationInfo) -> Artifact | None:
    """The release that a setting names, as a folder or name@version. An existing path wins."""
    if (path := locate(written, info)) is not None:
        return release_in(path)
    if not is_reference(written):
        return None
    try:
        return Releases((info.context or {}).get("store") or Path("artifacts")).find(written)
    except BadInputError as error:
        raise ValueError(str(error)) from error


class Releases:
    def __init__(self, store: Path) -> None:
        self.folder = store.absolute() / RELEASE
        self._issued = self.folder / ".issued"

    def references(self, name: str | None = None) -> list[str]:
        found = (path.name for path in self.folder.glob(f"{name or '*'}@*"))
        return sorted(filter(is_reference, found))

    def folders(self) -> list[Path]:
        return [self.folder / reference for reference in self.references()]

    def newest(self, name: str) -> str | None:
        def created(reference: str) -> float:
            with suppress(DamageError):
                if release := Artifact.open(self.folder / reference):
                    return datetime.fromisoformat(release.manifest.created).timestamp()
            return (self.folder / reference).stat().st_mtime

        return max(self.references(name), key=created, default=None)

    def next_version(self, name: str) -> str:
        """The next version number. A deleted release's number is not used again."""
        issued = (note.name for note in self._issued.glob(f"{name}@*"))
        taken = (key.partition("@")[2] for key in (*self.references(name), *issued))
        return str(1 + max((int(version) for version in taken if version.isdecimal()), default=0))

    def lock(self, name: str) -> Path:
        return self.folder.parent / "locks" / f"{RELEASE}-{name}"

    def writing(self, name: str) -> AbstractContextManager[None]:
        return locked(self.lock(name), f"release: waiting for another command that writes {name}")

    def staging(self, key: str) -> Path:
        """Where a release is written. Only complete ones get a name, so none lacks a manifest."""
        return self.folder / f".{key}"

    def install(self, key: str) -> Artifact:
        write_text(self._issued / key, "")
        self.staging(key).rename(self.folder / key)
        sync(self.folder)
        return self.find(key)

    def find(self, reference: str) -> Artifact:
        name, version = parse_name(reference)
        key = self.newest(name) if version == LATEST else version and reference
        if key and (folder := self.folder / key).is_dir():
            if release := Artifact.open(folder):
                return release
            raise DamageError(Damage(folder / MANIFEST, "is missing"), folder)
        known = self.references()
        hint = suggest(reference, known) if known else "`driftline release` or `pull` adds one."
        raise BadInputError(f"The store {self.folder.parent} has no release {reference}. {hint}")
