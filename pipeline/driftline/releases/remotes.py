"""The places that a release can be copied to: any fsspec file system, and the Hugging Face Hub."""

import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from driftline.core import progress
from driftline.core.errors import BadInputError, DriftlineError, one_line
from driftline.store.artifacts import Artifact
from driftline.store.manifests import MANIFEST, Manifest
from driftline.store.releases import CARD

_HUB_URL = re.compile(r"hf://(?:(datasets|models)/)?([\w.-]+/[\w.-]+)/?")


class Remote(ABC):
    """One release at one remote address."""

    place: str

    @abstractmethod
    def manifest(self) -> bytes | None:
        """The stored manifest, or None if the release is absent or its upload is unfinished."""

    @abstractmethod
    def download(self, name: str, target: Path) -> None: ...

    @abstractmethod
    def upload(self, release: Artifact, *, is_repair: bool) -> None:
        """Sends the files, and the manifest last. A repair sends only missing or cut files."""

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except DriftlineError:
            raise
        except Exception as error:  # each back end has errors of its own
            raise DriftlineError(
                f"Copying to or from {self.place} failed ({one_line(error)}). Check the address, "
                "your credentials and the free space, and run the command again."
            ) from error


def remote(url: str, key: str, is_model: bool | None = None) -> Remote:
    return Hub(url, key, is_model) if url.startswith("hf://") else FileSystem(url, key)


class FileSystem(Remote):
    def __init__(self, url: str, key: str) -> None:
        from fsspec.core import url_to_fs

        self.place = re.sub(r"(?<=://)[^/]*@", "", url).rstrip("/") + f"/{key}"
        try:
            self._files, root = url_to_fs(url)
        except (ImportError, ValueError) as error:
            raise BadInputError(
                f"Cannot use {self.place} ({one_line(error)}). Give a folder, or a URL whose "
                "fsspec package is installed. For s3://, that is Driftline's [s3] extra."
            ) from error
        self._folder = f"{root.rstrip('/')}/{key}"
        self._files.invalidate_cache()  # fsspec shares one instance, and its listings, in a process

    def manifest(self) -> bytes | None:
        with suppress(FileNotFoundError):
            return bytes(self._files.cat_file(f"{self._folder}/{MANIFEST}"))
        return None

    def download(self, name: str, target: Path) -> None:
        self._files.get_file(f"{self._folder}/{name}", str(target))

    def upload(self, release: Artifact, *, is_repair: bool) -> None:
        files = release.manifest.files
        names = [n for n in files if not is_repair or self._size(n) != files[n].size]
        with progress.bar("push", len(names), "file") as bar:
            for name in names:
                self._put(release.path / name, name)
                bar.update()
        if not is_repair:
            self._put(release.path / MANIFEST, MANIFEST)

    def _size(self, name: str) -> int | None:
        with suppress(FileNotFoundError):
            return int(self._files.size(f"{self._folder}/{name}"))
        return None

    def _put(self, file: Path, name: str) -> None:
        target = f"{self._folder}/{name}"
        try:
            self._files.put_file(str(file), target)
        except FileNotFoundError:
            if "s3" in self._files.protocol:  # no folders there, and a bucket is the user's to make
                raise
            self._files.makedirs(target.rpartition("/")[0], exist_ok=True)
            self._files.put_file(str(file), target)


class Hub(Remote):
    """A Hub repository for one release name, with a tag for each version."""

    def __init__(self, url: str, key: str, is_model: bool | None) -> None:
        from huggingface_hub import HfApi

        if not (match := _HUB_URL.fullmatch(url)):
            raise BadInputError(
                f"{url}: write hf://datasets/owner/name, or hf://owner/name for a model."
            )
        self._type = "dataset" if match[1] == "datasets" else "model"
        if is_model is not None and is_model != (self._type == "model"):
            right = f"hf://{'' if is_model else 'datasets/'}{match[2]}"
            raise BadInputError(f"{key} is a {'model' if is_model else 'data set'}. Write {right}.")
        self._api, self._repository, self._tag = HfApi(), match[2], key.partition("@")[2]
        self.place = f"{url.rstrip('/')}@{self._tag}"

    def manifest(self, branch: str | None = None) -> bytes | None:
        from huggingface_hub import errors

        absent = (
            errors.RepositoryNotFoundError,
            errors.RevisionNotFoundError,
            errors.RemoteEntryNotFoundError,
        )
        with tempfile.TemporaryDirectory() as folder, suppress(*absent):
            self.download(MANIFEST, Path(folder, MANIFEST), branch)
            return Path(folder, MANIFEST).read_bytes()
        return None

    def download(self, name: str, target: Path, branch: str | None = None) -> None:
        """Downloads a file without the Hub's cache, which would hold a second copy."""
        revision = branch or self._tag
        with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as folder:
            fetched = self._api.hf_hub_download(
                self._repository, name, repo_type=self._type, revision=revision, local_dir=folder
            )
            Path(str(fetched)).replace(target)

    def upload(self, release: Artifact, *, is_repair: bool) -> None:
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        if is_repair:  # a tagged commit cannot lose files
            return
        api, repository, manifest = self._api, self._repository, release.manifest
        api.create_repo(repository, repo_type=self._type, private=True, exist_ok=True)
        stale = self._files_of_the_last_release(manifest.key) - manifest.files.keys()
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationDelete(name) for name in sorted(stale)),
            *(CommitOperationAdd(n, release.path / n) for n in (*manifest.files, MANIFEST)),
        ]
        commit = api.create_commit(
            repository, operations, commit_message=f"Release {manifest.key}", repo_type=self._type
        )
        api.create_tag(repository, tag=self._tag, revision=commit.oid, repo_type=self._type)

    def _files_of_the_last_release(self, key: str) -> set[str]:
        """Refuses a repository that holds something else, which the commit would overwrite."""
        present = set(self._api.list_repo_files(self._repository, repo_type=self._type))
        with suppress(ValueError):
            last = Manifest.parse(self.manifest("main") or b"", self._repository)
            if last.key.partition("@")[0] == key.partition("@")[0]:
                return present & last.files.keys()
        if present - {".gitattributes", CARD}:
            raise BadInputError(
                f"{self._repository} holds something other than versions of this release. Name a "
                "new or empty repository."
            )
        return set()
