"""`driftline verify`: reads every file again, and compares it with its manifest."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from driftline.core import progress
from driftline.store.artifacts import RELEASE, Artifact, Damage, DamageError
from driftline.store.manifests import MANIFEST


@dataclass(frozen=True)
class Verification:
    artifacts: int
    files: int
    damage: list[Damage]
    """One entry for each damaged `file`, with its `problem`."""
    advice: list[str]

    def __str__(self) -> str:
        found = f"{len(self.damage):,} damaged" if self.damage else "all whole"
        total = f"{self.files:,} files in {self.artifacts:,} artifacts: {found}"
        return "\n".join([*self.advice, total])


def verify(folders: Sequence[Path]) -> Verification:
    """Checks finished artifacts. An unfinished one's shards are checked when a run resumes it."""
    errors, artifacts, files = [], 0, 0
    with progress.bar("verify", len(folders), "artifact") as bar:
        for folder in folders:
            try:
                if artifact := Artifact.open(folder):
                    artifacts, files = artifacts + 1, files + len(artifact.manifest.files)
                    errors += [DamageError(damage, folder) for damage in artifact.damage()]
                elif folder.parent.name == RELEASE:
                    raise DamageError(Damage(folder / MANIFEST, "is missing"), folder)
            except DamageError as error:
                artifacts += 1
                errors.append(error)
            bar.update()
    return Verification(artifacts, files, [e.damage for e in errors], list(map(str, errors)))
