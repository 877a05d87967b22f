"""Pushes and pulls releases. The manifest is copied last, and marks a copy as complete."""

from contextlib import suppress
from pathlib import Path

from driftline.core import progress
from driftline.core.errors import BadInputError, DriftlineError, one_line
from driftline.releases.remotes import Remote, remote
from driftline.store.artifacts import RELEASE, Artifact, DamageError, file_problem
from driftline.store.files import atomic_write, write_bytes
from driftline.store.manifests import MANIFEST, Manifest
from driftline.store.releases import LATEST, Releases, is_model, parse_name


def push(release: Artifact, url: str) -> str:
    """Uploads a release, and returns the copy's address."""
    release.require_intact()
    key = release.manifest.key
    target = remote(url, key, is_model(release))
    with target.explaining_errors():
        stored, existing = target.manifest(), None
        with suppress(ValueError):  # a missing or truncated manifest means an unfinished upload
            existing = Manifest.parse(stored or b"", target.place)
        if existing and existing.digest != release.manifest.digest:
            raise BadInputError(
                f"{target.place} exists with other contents, and a release never changes. Release "
                "this under another version."
            )
        target.upload(release, is_repair=existing is not None)
    return target.place


def pull(key: str, url: str, store: Path) -> Artifact:
    """Downloads a release. Resumes an interrupted pull, and repairs a damaged local copy."""
    name, version = parse_name(key)
    if version in (None, LATEST):
        raise BadInputError(f"Name the version to pull, as in {name}@1.")
    source, releases = remote(url, key), Releases(store)
    with source.explaining_errors():
        stored = source.manifest()
    manifest = _parse_manifest(stored, key, source.place)
    with releases.writing(name):
        is_new = not (releases.folder / key).exists()
        folder = releases.staging(key) if is_new else releases.folder / key
        with suppress(DamageError):
            own = None if is_new else Artifact.open(folder)
            if own and own.manifest.is_intact and own.manifest.digest != manifest.digest:
                raise BadInputError(
                    f"This store has another {key}, and a release never changes. Pull into another "
                    "with --store."
                )
        _download_missing(folder, manifest, source)
        write_bytes(folder / MANIFEST, stored or b"")
        if not is_new:
            return releases.find(key)
        for leftover in Artifact(folder, manifest).unlisted_files():  # of an interrupted command
            leftover.unlink()
        return releases.install(key)


def _parse_manifest(stored: bytes | None, key: str, place: str) -> Manifest:
    if stored is None:
        raise BadInputError(
            f"{place} has no {MANIFEST}. Check the name and your credentials, or push it again if "
            "that was interrupted."
        )
    try:
        manifest = Manifest.parse(stored, place)
        if not manifest.is_intact:
            raise ValueError("it has changed since it was written")
    except ValueError as error:
        raise DriftlineError(
            f"The manifest of {place} is damaged ({one_line(error)}). Delete it, and push again."
        ) from error
    if (manifest.stage, manifest.key) != (RELEASE, key):
        raise BadInputError(f"{place} holds {manifest.key}, not {key}. Pull it by that name.")
    return manifest


def _download_missing(folder: Path, manifest: Manifest, source: Remote) -> None:
    wanted = {n: r for n, r in manifest.files.items() if file_problem(folder / n, r)}
    with progress.bar("pull", len(wanted), "file") as bar:
        for name, record in wanted.items():
            with atomic_write(folder / name) as aside:
                with source.explaining_errors():
                    source.download(name, aside)
                if problem := file_problem(aside, record):
                    raise DriftlineError(
                        f"{name} at {source.place} {problem}. Delete it there, and push again."
                    )
            bar.update()
