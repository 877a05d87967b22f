"""Renders the page from its sections and a sample of trajectories."""

from collections.abc import Iterator

import jinja2

from driftline.core.tables import number, printable
from driftline.derive.filters.redaction import Redactor
from driftline.derive.gains import loss_warning
from driftline.executor.plan import Project, artifacts_of, needed_artifacts
from driftline.methods.datasets.mixing import expected_shares
from driftline.reports import provenance
from driftline.reports.funnel import funnel
from driftline.reports.html import results
from driftline.reports.html.charts import Section
from driftline.reports.html.data import data_sections
from driftline.reports.inspection import Inspector, Transcript
from driftline.reports.summaries import benchmarks_table
from driftline.reports.sweeps import Sweep
from driftline.stages import without_replaced
from driftline.stages.evaluate import with_all_figures
from driftline.stages.shared.planning import Step
from driftline.store.lineage import Lineage

_SHOWN = 24


def page(project: Project) -> str:
    if is_private := project.recipe.filter.personal_data:
        project.require_filtered("A report")
    inspector = Inspector(project)
    steps = [step for step in project.steps() if step.artifact]
    own = [step for step in steps if not step.is_preparation]
    artifacts = artifacts_of(own)
    for artifact in artifacts:
        artifact.require_intact(quick=True)
    needed = {label: artifact.manifest for label, artifact in needed_artifacts(steps).items()}
    lineage = Lineage.of(artifacts, project.store.root)
    sections = list(_sections(project, own, lineage))
    ran = [manifest for manifest in needed.values() if "policy" in manifest.spec]
    sources = provenance.sources_of(needed["tasks"]).items()
    warnings = [warning for artifact in artifacts for warning in artifact.manifest.warnings]
    facts = {
        "Method": project.recipe.train.method.name,
        "Source": "; ".join(provenance.source_text(s) for n, s in sources if n.endswith("source")),
        "Policy": provenance.policy_text(ran[0], lineage) if ran else "",
        "Not yet run": ", ".join(dict.fromkeys(s.stage for s in project.steps() if not s.artifact)),
    }
    scorers = provenance.scorers_table(needed)
    sections += [Section("Scorers", tables=[scorers])] if scorers.rows else []
    evaluations = artifacts_of(own, "evaluate")
    return _template().render(
        name=project.recipe.name,
        loss=loss_warning(evaluations[-1].manifest) if evaluations else None,
        facts={name: text for name, text in facts.items() if text},
        warnings=Redactor().value(warnings) if is_private else warnings,
        funnel=funnel(needed, lineage),
        sections=[*sections, results.cost(steps)],
        transcripts=_example_transcripts(inspector),
        has_tokens=inspector.has_tokens,
    )


def _sections(project: Project, steps: list[Step], lineage: Lineage) -> Iterator[Section]:
    if evaluations := artifacts_of(steps, "evaluate"):
        manifests = [with_all_figures(one, project.recipe).manifest for one in evaluations]
        yield results.before_and_after_section(manifests, lineage)
        yield results.sources_of_gain(manifests[-1])
        if benchmarks := benchmarks_table(manifests[-1]):
            yield Section("Benchmarks", "lm-eval's tasks, on both models.", tables=[benchmarks])
    if sweep := Sweep.latest(project.store.root, project.recipe.name):
        yield results.sweep_section(sweep)
    if models := artifacts_of(steps, "train"):
        yield results.training(models)
    last = max((step.round for step in steps if step.stage == "score"), default=1)
    data = artifacts_of([step for step in steps if step.stage == "tasks" or step.round == last])
    yield from _sources(project, steps)
    yield from data_sections(project.settled(), data)


def _sources(project: Project, steps: list[Step]) -> Iterator[Section]:
    """The shares of a mix, once the data that it trains on are made."""
    recipe = project.settled()
    if not recipe.source_weights or recipe.dataset.is_online:
        return
    if models := artifacts_of(steps, "train"):
        table = provenance.sources_table(models[-1].manifest.details["sources"])
    elif all(step.artifact for step in project.data_steps()):
        inputs = {a.manifest.name: a for a in without_replaced(artifacts_of(project.data_steps()))}
        shares = expected_shares(recipe.source_weights, recipe.dataset, inputs)
        table = provenance.sources_table(shares, is_estimate=True)
    else:
        return
    yield Section("Sources", "What each makes up of the training split.", tables=[table])


def _example_transcripts(inspector: Inspector) -> list[Transcript]:
    """Picks trajectories in turn from each end reason and drop reason, so that rare ones show."""
    tables = inspector.tables
    drop_reason = "NULL"
    if "dropped" in tables.names:
        drop_reason = "(SELECT min(reason) FROM dropped WHERE id = trajectory_id)"
    chosen = tables.query(
        f"""SELECT trajectory_id, row_number() OVER (
            PARTITION BY end_reason, least(n_turns, 2), reason, split ORDER BY md5(trajectory_id)
        ) * CASE WHEN reason IS NULL AND split = 'train' THEN 1 ELSE 3 END AS place
        FROM (SELECT *, {drop_reason} AS reason FROM trajectories JOIN tasks USING (task_id))
        ORDER BY place, md5(trajectory_id) LIMIT {_SHOWN}"""
    )
    found = map(inspector.transcript, chosen["trajectory_id"].to_pylist())
    return sorted(found, key=lambda one: (not one.is_trained, -(one.weight or 0)))


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=lambda value: printable(value) if isinstance(value, str) else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = number
    return environment.get_template("page.html.jinja")
