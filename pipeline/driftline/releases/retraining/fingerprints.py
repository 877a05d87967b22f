"""Digests that tell whether a cycle has anything new to do, and the gate's extra evaluations."""

from driftline.core import exact_json
from driftline.core.errors import BadInputError
from driftline.core.hashing import digest
from driftline.core.records import Split
from driftline.core.secrets import without_credentials
from driftline.executor.plan import Project
from driftline.methods.datasets.weighted import WeightedTurns
from driftline.models.policy import Policy, PolicySpec
from driftline.recipe.evaluation import PLAIN
from driftline.recipe.retraining import HookSpec
from driftline.store.artifacts import Artifact
from driftline.store.rows import read_tasks

_DIALOGUES = ("logs/", "demonstrations/")
_ADDED = ("error_budget", "max_benchmark_drop")
"""Settings that came after a release. They count only if set, so an upgrade starts no cycle."""


def extra_evaluations(project: Project) -> dict[str, Project]:
    """One project for each entry of `retrain.sets`, with that set as its evaluation."""
    projects = {}
    for name, further in project.recipe.retrain.sets.items():
        overrides = {f"evaluate.{key}": value for key, value in (further.model_extra or {}).items()}
        try:
            projects[name] = project.amended(overrides | PLAIN)
        except BadInputError as error:
            raise BadInputError(f"In retrain.sets.{name}: {error}") from error
    return projects


def refresh_sources(project: Project) -> None:
    """Asks the Hub for the data's newest commits, before planning. Models stay pinned."""
    recipe = project.recipe
    sections = [recipe.origin, recipe.evaluate.tasks, *recipe.filter.contamination]
    sections += [one.recipe.evaluate.tasks for one in extra_evaluations(project).values()]
    for section in filter(None, sections):
        for source in section.sources.values():
            source.refresh(project.store.lookups)
    for earlier in filter(None, (project.warm_start, *project.critics.values())):
        refresh_sources(earlier)


def training_fingerprint(project: Project) -> str:
    """Digests all that a candidate depends on but the champion: a promotion starts no cycle."""
    recipe, lookups = project.recipe, project.store.lookups
    # Files count by their contents, wherever they lie.
    elsewhere = ("tasks", "trajectories", "policy", "score", "evaluate")
    settings = {name: value for name, value in recipe.identity().items() if name not in elsewhere}
    del settings["sample"]["tasks_per_shard"]
    settings["sample"]["environment"] = recipe.sample.environment.contents(lookups)
    if isinstance(recipe.dataset, WeightedTurns):  # whose defaults depend on the method
        settings["credit"] = recipe.resolved_credit.identity()
    settings |= {"mix": recipe.source_weights} if recipe.source_weights else {}
    settings |= {"filter": recipe.filter.contents(lookups)} if recipe.filter else {}
    for name, part in (("rewrite", recipe.rewrite), ("variants", recipe.variants)):
        settings |= {name: part.contents(lookups)} if part else {}
    if project.critics:
        settings["critics"] = {n: training_fingerprint(one) for n, one in project.critics.items()}
    scorers = {name: [s.contents(lookups), s.passing] for name, s in recipe.scorers.items()}
    earlier = project.warm_start and training_fingerprint(project.warm_start)
    policy = recipe.policy.identity() if earlier else project.pin_policy().identity()
    released = recipe.release and recipe.release.manifest.spec["contents"]
    rows = _tasks_digest(project, project.build_tasks(), "train", "validation")
    return digest(
        *without_credentials([settings, scorers, policy]),
        earlier,
        released,
        rows,
        recipe.retrain.start_from,
    )


def gate_fingerprint(project: Project, sets: dict[str, Project]) -> str:
    spec = project.recipe.retrain
    unset = {name for name in _ADDED if name not in spec.model_fields_set}
    limits = spec.model_dump(exclude={"sets", "start_from", *HookSpec.model_fields, *unset})
    drops = {name: further.max_drop for name, further in spec.sets.items()}
    return digest(limits, drops, [_evaluation_identity(one) for one in (project, *sets.values())])


def _evaluation_identity(project: Project) -> object:
    tasks = project.build_tasks(of_evaluation=True)
    recipe, store = project.settled(), project.store
    elsewhere = ("tasks", "metric", "against", "greedy")
    settings = {k: value for k, value in recipe.evaluate.identity().items() if k not in elsewhere}
    if environment := recipe.evaluate.environment:
        settings["environment"] = environment.contents(store.lookups)
    if against := recipe.evaluate.against:
        rival = PolicySpec().model_copy(update={"model": against})
        settings["against"] = Policy.pin(rival, store.lookups, "evaluate.against").contents
    if recipe.metric.verdicts_version > 1:
        settings["verdicts_version"] = recipe.metric.verdicts_version
    if benchmarks := recipe.evaluate.benchmarks:
        settings["benchmarks"] = [one.contents(store.lookups) for one in benchmarks]
    metric = recipe.metric.contents(store.lookups), recipe.metric.passing
    return (
        without_credentials(settings),
        without_credentials(metric),
        _tasks_digest(project, tasks, recipe.evaluate.split),
    )


def _tasks_digest(project: Project, task_set: Artifact, *splits: Split) -> str:
    """Digests the tasks of these splits. Dropped rows and other splits do not affect it."""

    def read() -> str:
        task_set.require_intact()
        fields = (vars(task).items() for task in read_tasks(task_set, *splits))
        tasks = [exact_json.dumps({k: v for k, v in own if k != "identity"}) for own in fields]
        files = task_set.manifest.files.items() if "train" in splits else ()
        return digest(tasks, [f.sha256 for n, f in files if n.startswith(_DIALOGUES)])

    return project.store.lookups.remember(("rows", task_set.manifest.digest, splits), read)
