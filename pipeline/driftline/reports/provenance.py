"""Describes in words where a data set or a model came from, using only its manifests."""

from collections.abc import Mapping
from typing import Any

from driftline.core.tables import Table, counted, percent, settings_table
from driftline.models.policy import PINNED
from driftline.stages import original_of
from driftline.store.artifacts import RELEASE
from driftline.store.lineage import Lineage
from driftline.store.manifests import Manifest

_NOT_SHOWN = {"version", "tasks_per_shard", "round", "origin", "options", "policy", "tasks"}
_SCORE_COUNTS = ("turns_", "trajectories_")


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


def source_settings(tasks: Manifest) -> Mapping[str, Any]:
    """The `tasks` or `trajectories` section that a tasks artifact was read with."""
    settings: Mapping[str, Any] = tasks.spec.get("trajectories", tasks.spec)
    return settings


def sources_of(tasks: Manifest) -> dict[str, Mapping[str, Any]]:
    """The sources that a tasks artifact read, keyed by the setting that names each."""
    spec = source_settings(tasks)
    if "mix" in spec:
        return {f"mix.{name}.source": entry["source"] for name, entry in spec["mix"].items()}
    settings = ("source", "holdout", "validation")
    return {name: spec[name] for name in settings if isinstance(spec.get(name), dict)}


def policy_text(manifest: Manifest, lineage: Lineage) -> str:
    """Describes the model that a stage ran, or started from."""
    link = manifest.inputs.get("policy")
    if link is None:
        return _pinned_text(manifest.spec["policy"])
    is_released = link["stage"] == RELEASE
    own = f"the release {link['key']}" if is_released else "an earlier training's model"
    base = base_policy(manifest, lineage)
    return f"{own}, which goes back to {_pinned_text(base)}" if base else own


def base_policy(manifest: Manifest, lineage: Lineage) -> Mapping[str, Any] | None:
    """The model at the start of a chain of rounds and warm starts, or None if a link is lost."""
    while link := manifest.inputs.get("policy"):
        found = lineage.find(link)
        if found and found.stage == RELEASE:
            found = next((m for m in lineage.inputs(found).values() if m.stage == "train"), None)
        if found is None:
            return None
        manifest = found
    return dict(manifest.spec["policy"])


def _pinned_text(policy: Mapping[str, Any]) -> str:
    adapter = f", with an adapter of digest {policy['adapter']}" if "adapter" in policy else ""
    if "model" in policy:
        return f"{policy['model']}, revision {policy['revision']}{adapter}"
    return f"a local model, digest {policy['weights']}{adapter}"


def evaluation_text(evaluation: Manifest, lineage: Lineage) -> str:
    rival, metric = evaluation.spec.get("against"), evaluation.spec["metric"]
    reference = rival and (source_text(rival) if "release" in rival else _pinned_text(rival))
    tasks = lineage.inputs(evaluation).get("tasks")
    sources = sources_of(tasks) if tasks else {}
    source = sources.get(evaluation.spec["split"]) or sources.get("source")
    return (
        f"The reference is {reference or 'the starting model'}. "
        + (f"The tasks are from {source_text(source)}. " if source else "")
        + f"The scores are {_origin_of_scores(metric)}, by the scorer {metric['kind']}."
    )


def sampling_settings(sample: Manifest) -> dict[str, Any]:
    settings = {name: value for name, value in sample.spec.items() if name not in _NOT_SHOWN}
    policy = {name: value for name, value in sample.spec["policy"].items() if name not in PINNED}
    engine = sample.details.get("engine")
    return settings | {"seed": sample.spec["seed"][0], "engine": engine, "policy": policy}


def tokens_trained(manifest: Manifest) -> float:
    return manifest.counts.get("trained_tokens", 0) * float(manifest.details.get("epochs", 1))


def repeats_rows(manifest: Manifest) -> bool:
    """Whether the artifact repeats an earlier stage's rows, which must not be counted twice."""
    return original_of(manifest) is not None


def is_model_labelled(scorer: Mapping[str, Any]) -> bool:
    return "model" in scorer


def scorers_table(steps: Mapping[str, Manifest]) -> Table:
    rows = []
    for label, step in steps.items():
        scorers = step.spec.get("scorer", {}) if step.stage == "train" else {}  # on-policy SFT's
        if step.stage == "score":
            scorers = {label.replace("score ", "", 1): step.spec["scorer"]}
        statuses = {n: c for n, c in step.counts.items() if n.startswith(_SCORE_COUNTS)}
        rows += [
            (name, _origin_of_scores(scorer), _settings_text(scorer), counted(statuses))
            for name, scorer in scorers.items()
        ]
    return Table(("Scorer", "Its scores are", "Settings", "Results"), rows)


def sources_table(shares: Mapping[str, Mapping[str, float]], *, is_estimate: bool = False) -> Table:
    """What each source of a mix makes up of the training split."""
    names = ("rows", "tokens", "loss_weight")
    totals = {name: sum(own[name] for own in shares.values()) or 1 for name in names}
    rows = [
        (
            source,
            f"{own['weight']:g}",
            f"{own['rows']:,}",
            *(percent(own[n] / totals[n]) for n in names),
        )
        for source, own in shares.items()
    ]
    tokens = "Share of tokens" + " (estimated)" * is_estimate
    header = ("Source", "Weight", "Rows", "Share of rows", tokens, "Share of loss weight")
    return Table(header, rows, range(1, len(header)))


def with_upstream(steps: Mapping[str, Manifest], lineage: Lineage) -> dict[str, Manifest]:
    """The steps, preceded by those of the release whose trajectories they imported, if any."""
    imports = (s for s in steps.values() if s.stage == "tasks" and "trajectories" in s.spec)
    for release in (release for step in imports for release in lineage.inputs(step).values()):
        earlier = with_upstream(lineage.inputs(release), lineage)
        return {f"{label} (in {release.key})": one for label, one in earlier.items()} | dict(steps)
    return dict(steps)


def _origin_of_scores(scorer: Mapping[str, Any]) -> str:
    if is_model_labelled(scorer):
        return "model-labelled"
    if "policy" in scorer:
        return "the policy's own log-probabilities"
    return "as imported" if scorer["kind"] == "given" else "computed by a program"


def _settings_text(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}: {value}" for name, value in settings_table(settings).rows)
