"""The evaluations of the gate, and digests that tell whether a cycle has anything to do."""

from typing import Any

from driftline.errors import BadInputError
from driftline.graph import evaluation_tasks
from driftline.hashing import digest
from driftline.plan import Project
from driftline.store.jobs import Job


def further_sets(project: Project) -> dict[str, Project]:
    """The recipe once for each, with that set in place of its evaluation."""
    projects = {}
    for name, further in project.recipe.retrain.sets.items():
        overrides = {f"evaluate.{key}": value for key, value in (further.model_extra or {}).items()}
        try:
            projects[name] = project.amended(overrides | {"evaluate.greedy": False})
        except BadInputError as error:
            raise BadInputError(f"In retrain.sets.{name}: {error}") from error
    return projects


def look_again(project: Project) -> None:
    """Before anything is planned. Models stay at their commits."""
    recipe = project.recipe
    sections = [recipe.origin, recipe.evaluate.tasks]
    sections += [one.recipe.evaluate.tasks for one in further_sets(project).values()]
    for section in filter(None, sections):
        for source in section.sources.values():
            source.look_again(project.store.lookups)
    if project.warm_start:
        look_again(project.warm_start)


def training_terms(project: Project) -> str:
    """All that a candidate depends on but the champion, whose promotion is no reason to retrain."""
    recipe, lookups = project.recipe, project.store.lookups
    # Files count by their contents, wherever they lie.
    elsewhere = ("tasks", "trajectories", "policy", "score", "evaluate")
    settings = {name: value for name, value in recipe.identity().items() if name not in elsewhere}
    scorers = {name: [s.contents(lookups), s.passing] for name, s in recipe.scorers.items()}
    policy: Any = (
        project.pin_policy().identity()
        if project.warm_start is None
        else [recipe.policy.identity(), training_terms(project.warm_start)]
    )
    return digest(
        settings, scorers, policy, recipe.retrain.start_from, _rows(project, project.tasks_job)
    )


def gate_terms(project: Project, sets: dict[str, Project]) -> str:
    limits = project.recipe.retrain.model_dump(
        exclude={"sets", "hook", "hook_timeout", "start_from"}
    )
    drops = {name: further.max_drop for name, further in project.recipe.retrain.sets.items()}
    return digest(limits, drops, [_evaluation(one) for one in (project, *sets.values())])


def _evaluation(project: Project) -> object:
    recipe, store = project.settled(), project.store
    elsewhere = ("tasks", "metric", "against", "greedy")
    settings = {k: value for k, value in recipe.evaluate.identity().items() if k not in elsewhere}
    own = evaluation_tasks(recipe, store)
    metric = recipe.metric.contents(store.lookups), recipe.metric.passing
    return settings, metric, own and _rows(project, own)


def _rows(project: Project, job: Job) -> object:
    """A row that is left out, such as a duplicate, changes nothing."""
    files = project.store.build(job).manifest.files
    return {name: file.sha256 for name, file in files.items() if not name.startswith("dropped/")}
