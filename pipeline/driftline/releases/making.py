"""Makes a release: a name for a recipe's data set or model that always means the same files."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from driftline.core.errors import BadInputError
from driftline.core.hashing import digest
from driftline.core.secrets import redacted
from driftline.derive.filters.redaction import Redactor
from driftline.derive.statistics import overlap
from driftline.executor.plan import Project, as_released, needed_artifacts
from driftline.executor.runner import Runner
from driftline.methods.datasets.mixing import expected_shares
from driftline.releases import data_sets, rebuilding
from driftline.reports.cards import Card
from driftline.sources.splits import identity_of
from driftline.stages import STAGES
from driftline.stages.evaluate import with_all_figures
from driftline.stages.shared.planning import Step
from driftline.store.artifacts import RELEASE, Artifact, DamageError, Draft
from driftline.store.claims import Claim
from driftline.store.files import link_or_copy, write_text
from driftline.store.jobs import complete
from driftline.store.lineage import LINEAGE, Lineage
from driftline.store.manifests import Manifest
from driftline.store.releases import CARD, LATEST, Releases, as_name, parse_name
from driftline.store.rows import read_tasks


def model_name(project: Project) -> str:
    return f"{as_name(project.recipe.name)}-model"


def release(runner: Runner, wanted: str | None, *, model: bool) -> Artifact:
    """Runs the stages that are missing, and then publishes their data set or model."""
    project = runner.project
    default_name = model_name(project) if model else as_name(project.recipe.name)
    name, version = parse_name(wanted or default_name)
    if version == LATEST:
        raise BadInputError(f"@{LATEST} always means the newest version. Choose another, or none.")
    if not model and project.recipe.dataset.is_online:
        raise BadInputError(
            f"{project.recipe.train.method.name} samples as it trains, so it has no data set to "
            "release. Add --model."
        )
    with Claim(project.store) as claim:
        runner = replace(runner, claim=claim)
        (runner.run if model else runner.run_data)()
        steps = runner.hold(project.steps if model else project.data_steps)
        return publish(project, steps, name, version, model=model)


def publish(
    project: Project, steps: list[Step], name: str, version: str | None, *, model: bool
) -> Artifact:
    """Releases finished steps. The version defaults to the next, unless nothing has changed."""
    last, origin = steps[-1].round, project.recipe.origin
    data = [s for s in steps if s.stage == "tasks" or (s.round == last and STAGES[s.stage].is_data)]
    inputs = needed_artifacts(steps if model else data)
    spec = _model_spec(project, inputs) if model else data_sets.spec(project)
    spec["license"] = origin.stated_license(project.store.lookups)
    spec["overlap"] = _overlap(project, inputs.get("filter tasks", inputs["tasks"]))
    spec["contents"] = digest(spec, [artifact.manifest.digest for artifact in inputs.values()])

    releases = Releases(project.store.root)
    with releases.writing(name):
        # A damaged release is an error only if its version was asked for explicitly.
        with suppress(BadInputError, *([] if version else [DamageError])):
            known = releases.find(f"{name}@{version or LATEST}")
            if known.manifest.spec["contents"] == spec["contents"]:
                known.require_intact()
                return known
        key = f"{name}@{version or releases.next_version(name)}"
        if (releases.folder / key).exists():
            raise BadInputError(
                f"{key} exists with other contents, and a release never changes. Choose another "
                f"version, or leave it out for {name}@{releases.next_version(name)}."
            )
        spec["command"] = rebuilding.command(project, key, model=model)
        shutil.rmtree(releases.staging(key), ignore_errors=True)
        _write(project, Draft(releases.staging(key)), key, spec, inputs)
        return releases.install(key)


def _write(
    project: Project, draft: Draft, key: str, spec: dict[str, Any], inputs: Mapping[str, Artifact]
) -> None:
    for artifact in inputs.values():
        artifact.require_intact()
    if spec["kind"] == "model":
        _copy_model(_last_model(inputs), draft.path)
    else:
        data = as_released(inputs.values())
        data_sets.write(draft, spec, data)
        if weights := spec.get("mix"):
            draft.details["sources"] = expected_shares(weights, project.settled().dataset, data)
    shown = [with_all_figures(artifact, project.recipe) for artifact in inputs.values()]
    ancestors = Lineage.of(shown, project.store.root).manifests
    lineage = Lineage(_publishable(one, project) for one in ancestors)
    found = {label: lineage.find(artifact.manifest.link()) for label, artifact in inputs.items()}
    manifests = {label: manifest for label, manifest in found.items() if manifest}
    write_text(draft.path / CARD, str(Card(key, spec, draft.details, manifests, lineage)))
    write_text(draft.path / LINEAGE, lineage.as_json())
    write_text(draft.path / "recipe.yaml", rebuilding.recipe(project))
    complete(draft, RELEASE, key, spec, inputs)


def _publishable(manifest: Manifest, project: Project) -> Manifest:
    """An earlier version's settings may hold a credential, and a warning may quote a row."""
    warnings = manifest.warnings
    warnings = Redactor().value(warnings) if project.recipe.filter.personal_data else warnings
    return manifest.model_copy(update={"spec": redacted(manifest.spec), "warnings": warnings})


def _last_model(inputs: Mapping[str, Artifact]) -> Artifact:
    return [artifact for artifact in inputs.values() if artifact.manifest.stage == "train"][-1]


def _model_spec(project: Project, inputs: Mapping[str, Artifact]) -> dict[str, Any]:
    weights = _last_model(inputs).manifest.weights
    return {
        "kind": "model",
        "weights": weights,
        "policy": redacted(project.nearest_policy.spec.identity()),
    }


def _copy_model(model: Artifact, folder: Path) -> None:
    """Copies the model's files, without the tables and logs of its training."""
    for name in model.manifest.files:
        if "/" not in name or name.startswith(("adapter/", "heads/")):
            (folder / name).parent.mkdir(exist_ok=True)
            copy = link_or_copy if name.endswith(".safetensors") else shutil.copyfile
            copy(model.path / name, folder / name)


def _overlap(project: Project, task_set: Artifact) -> dict[str, int]:
    held_out = read_tasks(task_set, "holdout")
    if project.recipe.evaluate.tasks:
        held_out += read_tasks(project.build_tasks(of_evaluation=True))
    trained = read_tasks(task_set, "train")
    if not all(any(task.identity for task in side) for side in (held_out, trained)):
        held_out, trained = (
            [replace(t, identity=None) for t in side] for side in (held_out, trained)
        )
    return overlap(set(map(identity_of, held_out)), map(identity_of, trained))
