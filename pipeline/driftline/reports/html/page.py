"""Gathering the sections and a sample of trajectories into one file."""

from collections.abc import Iterator
from importlib import resources
from typing import Any

import jinja2

from driftline.core.tables import counted, number, printable
from driftline.derive.gains import loss_warning
from driftline.executor.plan import Project
from driftline.reports import provenance
from driftline.reports.funnel import funnel
from driftline.reports.html import results
from driftline.reports.html.data import data_sections
from driftline.reports.html.sections import Section
from driftline.reports.inspection import Inspector
from driftline.reports.transcript import Transcript
from driftline.stages import without_replaced
from driftline.stages.evaluate import with_all_figures
from driftline.stages.shared.planning import Step
from driftline.store.artifacts import Artifact
from driftline.store.lineage import Lineage

_SHOWN = 24


def page(project: Project) -> str:
    inspector = Inspector(project)
    steps = [step for step in project.steps() if step.artifact]
    own = [step for step in steps if not step.is_preparation]
    artifacts = _artifacts(own)
    for artifact in artifacts:
        artifact.require_whole(quick=True)
    needed = {
        s.label(steps[-1].round): s.artifact.manifest for s in own if s.artifact and s.is_needed
    }
    lineage = Lineage.of(artifacts, project.store.root)
    sections = list(_sections(project, own, lineage))
    ran = [manifest for manifest in needed.values() if "policy" in manifest.spec]
    facts = {"Method": project.recipe.train.method.name} | {
        "Source": provenance.source_text(provenance.sources_of(needed["tasks"])["source"]),
        "Policy": provenance.policy_text(ran[0], lineage) if ran else "",
        "Not yet run": ", ".join(dict.fromkeys(s.stage for s in project.steps() if not s.artifact)),
    }
    scorers = provenance.scorers_table(needed)
    sections += [Section("Scorers", tables=[scorers])] if scorers.rows else []
    evaluations = _artifacts(own, "evaluate")
    return _template().render(
        name=project.recipe.name,
        loss=loss_warning(evaluations[-1].manifest) if evaluations else None,
        facts={name: text for name, text in facts.items() if text},
        warnings=[warning for artifact in artifacts for warning in artifact.manifest.warnings],
        funnel=funnel(needed, lineage),
        sections=[*sections, results.cost(steps)],
        transcripts=_sample_of(inspector),
        has_tokens=inspector.has_tokens,
    )


def _sections(project: Project, steps: list[Step], lineage: Lineage) -> Iterator[Section]:
    if evaluations := _artifacts(steps, "evaluate"):
        manifests = [with_all_figures(one, project.recipe).manifest for one in evaluations]
        yield results.effect(manifests, lineage)
        yield results.sources_of_gain(manifests[-1])
    if models := _artifacts(steps, "train"):
        yield results.training(models)
    last = max((step.round for step in steps if step.stage == "score"), default=1)
    data = _artifacts([step for step in steps if step.stage == "tasks" or step.round == last])
    yield from data_sections(
        project.settled(), {artifact.manifest.name: artifact for artifact in without_replaced(data)}
    )


def _artifacts(steps: list[Step], stage: str | None = None) -> list[Artifact]:
    return [step.artifact for step in steps if step.artifact and stage in (None, step.stage)]


def _sample_of(inspector: Inspector) -> list[Transcript]:
    """Taken in turn from each kind of ending and each fate, so that rare ones show too."""
    tables = inspector.tables
    fate = (
        "(SELECT min(reason) FROM dropped WHERE id = trajectory_id)"
        if "dropped" in tables.names
        else "NULL"
    )
    chosen = tables.query(
        f"""SELECT trajectory_id, row_number() OVER (
            PARTITION BY end_reason, least(n_turns, 2), fate, split ORDER BY md5(trajectory_id)
        ) * CASE WHEN fate IS NULL AND split = 'train' THEN 1 ELSE 3 END AS place
        FROM (SELECT *, {fate} AS fate FROM trajectories JOIN tasks USING (task_id))
        ORDER BY place, md5(trajectory_id) LIMIT {_SHOWN}"""
    )
    found = map(inspector.transcript, chosen["trajectory_id"].to_pylist())
    return sorted(found, key=lambda one: (not one.is_trained, -(one.weight or 0)))


def _template() -> jinja2.Template:
    def as_text(value: Any) -> Any:
        return printable(value) if isinstance(value, str) else value

    environment = jinja2.Environment(
        autoescape=True,
        finalize=as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"counted": counted, "number": number}
    return environment.from_string(
        (resources.files(__package__) / "page.html.jinja").read_text("utf-8")
    )
