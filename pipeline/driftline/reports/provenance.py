"""Where a data set or a model came from, in words, from its manifests."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from driftline.reports.tables import Table, as_written, counted, flattened
from driftline.store.artifacts import RELEASE
from driftline.store.lineage import Lineage
from driftline.store.manifests import Manifest

_USUAL = {"version", "tasks_per_shard", "round", "origin", "options", "policy", "tasks"}


def source_text(source: Mapping[str, Any]) -> str:
    if "files" in source:
        return ", ".join(f"{name} (SHA-256 {digest[:12]})" for name, digest in source["files"])
    if "hub" in source:
        config = f", config {source['config']}" if source["config"] else ""
        return f"{source['hub']}{config}, split {source['split']}, revision {source['revision']}"
    if "release" in source:
        return f"the release {source['release']}"
    settings = _settings_text({**source, "generator": None})
    return f"the built-in generator {source['generator']} ({settings})"


def sources_of(tasks: Manifest) -> dict[str, Mapping[str, Any]]:
    """By the setting that names each."""
    spec = tasks.spec.get("trajectories", tasks.spec)
    settings = ("source", "holdout", "validation")
    return {name: spec[name] for name in settings if isinstance(spec.get(name), dict)}


def policy_text(manifest: Manifest) -> str:
    """The model that a stage ran, or started from."""
    policy, link = manifest.spec["policy"], manifest.inputs.get("policy")
    if "model" in policy:
        text = f"{policy['model']}, revision {policy['revision']}"
    elif link and link["stage"] == RELEASE:
        text = f"the release {link['key']}"
    else:
        origin = "the model of an earlier training" if link else "a local model"
        text = f"{origin}, digest {policy['weights']}"
    return text + (
        f", with an adapter of digest {policy['adapter']}" if "adapter" in policy else ""
    )


def reference_text(evaluation: Manifest) -> str:
    rival = evaluation.spec.get("against")
    return f"evaluate.against ({', '.join(rival.values())})" if rival else "the starting model"


def policy_settings(manifest: Manifest) -> dict[str, Any]:
    pinned = {"model", "revision", "weights", "adapter"}
    return {name: value for name, value in manifest.spec["policy"].items() if name not in pinned}


def sampling_settings(sample: Manifest) -> dict[str, Any]:
    settings = {name: value for name, value in sample.spec.items() if name not in _USUAL}
    return settings | {"seed": sample.spec["seed"][0], "engine": sample.details.get("engine")}


def is_model_labelled(score: Manifest) -> bool:
    return "model" in score.spec["scorer"]


def scorers_table(steps: Mapping[str, Manifest]) -> Table:
    rows = []
    for label, score in ((name, one) for name, one in steps.items() if one.stage == "score"):
        scorer = score.spec["scorer"]
        statuses = {
            n: c for n, c in score.counts.items() if n.startswith(("turns_", "trajectories_"))
        }
        name = label.replace("score ", "", 1)
        rows.append((name, _origin_of_scores(score), _settings_text(scorer), counted(statuses)))
    return Table(("Scorer", "Its scores are", "Settings", "Results"), rows)


def with_upstream(steps: Mapping[str, Manifest], lineage: Lineage) -> dict[str, Manifest]:
    """Adds, in front, the steps of a release whose trajectories these steps imported."""
    for release in _imported_releases(steps.values(), lineage):
        earlier = with_upstream(lineage.inputs(release), lineage)
        return {f"{label} (in {release.key})": one for label, one in earlier.items()} | dict(steps)
    return dict(steps)


def _imported_releases(steps: Iterable[Manifest], lineage: Lineage) -> Iterator[Manifest]:
    for step in (step for step in steps if step.stage == "tasks" and "trajectories" in step.spec):
        yield from lineage.inputs(step).values()


def _origin_of_scores(score: Manifest) -> str:
    if is_model_labelled(score):
        return "model-labelled"
    return "as imported" if score.spec["scorer"]["kind"] == "given" else "computed by a program"


def _settings_text(settings: Mapping[str, Any]) -> str:
    pairs = ((name, value) for name, value in flattened(settings) if value not in (None, {}, []))
    return ", ".join(f"{name}: {as_written(value)}" for name, value in pairs)
