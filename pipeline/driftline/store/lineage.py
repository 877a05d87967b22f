"""Follows manifests from an artifact back to its tasks."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from driftline.store.artifacts import RELEASE, Artifact, Damage, DamageError, file_problem
from driftline.store.manifests import Manifest

LINEAGE = "lineage.json"
"""A release's file with the manifests of all its ancestors, so that they travel with it."""


class Lineage:
    def __init__(self, manifests: Iterable[Manifest]) -> None:
        self.manifests = list({(m.name, m.digest): m for m in manifests}.values())
        self._by_content = {(m.stage, m.digest): m for m in self.manifests}
        self._by_key = {(m.stage, m.digest, m.key): m for m in self.manifests}

    @classmethod
    def of(cls, artifacts: Iterable[Artifact], store: Path) -> "Lineage":
        """The artifacts and their ancestors, as far as the store or a release still knows them."""
        waiting, seen, manifests = list(artifacts), set[Path](), []
        while waiting:
            artifact = waiting.pop(0)
            if artifact.path in seen:
                continue
            seen.add(artifact.path)
            manifests.append(artifact.manifest)
            if artifact.manifest.stage == RELEASE:
                manifests += cls.within(artifact).manifests
            else:
                waiting += inputs_in(store, artifact.manifest)
        return cls(manifests)

    @classmethod
    def within(cls, release: Artifact) -> "Lineage":
        file = release.path / LINEAGE
        if problem := file_problem(file, release.manifest.files[LINEAGE]):
            raise DamageError(Damage(file, problem), release.path)
        return cls(map(Manifest.model_validate, json.loads(file.read_bytes())))

    def find(self, link: Mapping[str, str]) -> Manifest | None:
        """The manifest that a link names. Keys hash inputs by content, so an equal one will do."""
        content = link["stage"], link["digest"]
        return self._by_key.get((*content, link["key"])) or self._by_content.get(content)

    def inputs(self, manifest: Manifest) -> dict[str, Manifest]:
        found = {role: self.find(link) for role, link in manifest.inputs.items()}
        return {role: one for role, one in found.items() if one}

    def as_json(self) -> str:
        return json.dumps([manifest.model_dump(mode="json") for manifest in self.manifests])


def steps_of(release: Artifact) -> list[Manifest]:
    return list(Lineage.within(release).inputs(release.manifest).values())


def linked_in(store: Path, link: Mapping[str, str]) -> Artifact | None:
    """The artifact that a link names, if the store still holds it with the same contents."""
    found = Artifact.open(store / link["stage"] / link["key"])
    return found if found and found.manifest.digest == link["digest"] else None


def inputs_in(store: Path, manifest: Manifest) -> list[Artifact]:
    return [found for link in manifest.inputs.values() if (found := linked_in(store, link))]
