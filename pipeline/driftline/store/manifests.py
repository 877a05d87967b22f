"""An artifact's manifest: its settings, inputs, counts and the digests of its files."""

import json
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from pydantic import BaseModel, ConfigDict, field_validator

from driftline.core.errors import DriftlineError
from driftline.core.hashing import digest

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


class NewerFormatError(DriftlineError):
    """The file was written by a later version of Driftline, in a format this one cannot read."""


class FileRecord(BaseModel):
    sha256: str
    size: int


class Manifest(BaseModel):
    """An artifact's manifest.json. It is written last, so only a complete artifact has one."""

    model_config = ConfigDict(extra="allow")  # the checksum covers a later version's fields too

    format_version: int
    stage: str
    key: str
    digest: str
    spec: dict[str, Any]
    inputs: dict[str, dict[str, str]]
    counts: dict[str, int]
    details: dict[str, Any]
    warnings: list[str]
    created: str
    seconds: float
    libraries: dict[str, str]
    files: dict[str, FileRecord]
    checksum: str | None = None
    """A digest of all the fields above, since promotions and cards rely on them."""

    @classmethod
    def parse(cls, stored: bytes, place: object) -> "Manifest":
        """Raises ValueError if the bytes are not a manifest. `place` names them in errors."""
        return cls.model_validate(read_versioned(stored, place))

    @field_validator("files")
    @classmethod
    def _stay_in_the_folder(cls, files: dict[str, FileRecord]) -> dict[str, FileRecord]:
        for path in map(PurePosixPath, files):
            if path.is_absolute() or ".." in path.parts or str(path) in (".", MANIFEST):
                raise ValueError(f"it lists the file '{path}', which an artifact cannot hold")
        return files

    @property
    def name(self) -> str:
        """The artifact's path in a store: stage/key."""
        return f"{self.stage}/{self.key}"

    @property
    def dropped(self) -> dict[str, int]:
        """The number of rows that the stage dropped, by reason."""
        counts = self.counts.items()
        return {n.removeprefix("dropped_"): c for n, c in counts if n.startswith("dropped_")}

    @property
    def weights(self) -> str:
        """The digest of a trained model's own files, without the tables in its subfolders."""
        return content_digest({name: file for name, file in self.files.items() if "/" not in name})

    @property
    def is_intact(self) -> bool:
        return self.checksum in (None, self.signed().checksum)

    def signed(self) -> "Manifest":
        written = self.model_dump_json(exclude={"checksum"}, exclude_unset=True)
        return self.model_copy(update={"checksum": digest(json.loads(written))})

    def link(self) -> dict[str, str]:
        """The entry by which another manifest lists this artifact among its inputs."""
        return self.model_dump(include={"stage", "key", "digest"})


def content_digest(files: Mapping[str, FileRecord]) -> str:
    return digest({name: record.sha256 for name, record in files.items()})


def read_versioned(stored: bytes, place: object) -> dict[str, Any]:
    """Parses a JSON object that has a `format_version`. Raises ValueError for anything else."""
    found = json.loads(stored)
    if not isinstance(found, dict) or not isinstance(version := found.get("format_version"), int):
        raise ValueError("it has no format_version")
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{place} has store format {version}, and this version of Driftline reads up to "
            f"{FORMAT_VERSION}. Upgrade Driftline."
        )
    return found
