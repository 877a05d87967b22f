"""`driftline lineage`: everything that a model or a data set was made from, newest first."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from driftline.core.tables import printable
from driftline.reports import provenance
from driftline.stages.shared.summary import stage_summary
from driftline.store.artifacts import RELEASE, Artifact
from driftline.store.lineage import Lineage, linked_in
from driftline.store.manifests import Manifest


@dataclass(frozen=True)
class Ancestor:
    stage: str
    key: str
    digest: str
    inputs: list[str]
    """Each input as stage/key."""
    summary: str
    path: Path | None
    """None if the artifact is not in this store."""

    def __str__(self) -> str:
        place = "" if self.path else " (not in this store)"
        lines = [f"{self.stage}/{self.key}{place}", *self.summary.splitlines()]
        lines += [f"from {', '.join(self.inputs)}"] if self.inputs else []
        return printable("\n    ".join(lines))


def ancestry(artifact: Artifact, store: Path) -> list[Ancestor]:
    """Lists the artifact and its ancestors. Each comes before its inputs, so tasks come last."""
    lineage, seen, order = Lineage.of([artifact], store), set[tuple[str, str]](), list[Ancestor]()
    # Depth first without recursion, since a nightly chain of champions grows long.
    waiting = [(artifact.manifest.link(), False)]
    while waiting:
        link, is_expanded = waiting.pop()
        manifest = lineage.find(link)
        if is_expanded:
            order.append(_ancestor(link, lineage, artifact, store))
        elif (link["key"], link["digest"]) not in seen:
            seen.add((link["key"], link["digest"]))
            inputs = list(manifest.inputs.values()) if manifest else []
            waiting += [(link, True), *((one, False) for one in reversed(inputs))]
    return order[::-1]


def _ancestor(link: dict[str, str], lineage: Lineage, start: Artifact, store: Path) -> Ancestor:
    found = start if link == start.manifest.link() else linked_in(store, link)
    inputs, summary = [], "its manifest is gone"
    if manifest := lineage.find(link):
        inputs = [f"{one['stage']}/{one['key']}" for one in manifest.inputs.values()]
        summary = "\n".join(filter(None, _summary(manifest, lineage)))
    return Ancestor(**link, inputs=inputs, summary=summary, path=found.path if found else None)


def _summary(manifest: Manifest, lineage: Lineage) -> Iterator[str]:
    spec = manifest.spec
    if manifest.stage == RELEASE:
        kind = "a model" if spec["kind"] == "model" else "a data set"
        yield f"{kind}, released on {manifest.created[:10]}"
        return
    name = spec.get("method") or spec.get("name")
    yield f"{name}: {stage_summary(manifest)}" if name else stage_summary(manifest)
    if "policy" in spec:
        yield f"policy: {provenance.policy_text(manifest, lineage)}"
    if manifest.stage == "tasks":
        for setting, source in provenance.sources_of(manifest).items():
            yield f"{setting}: {provenance.source_text(source)}"
