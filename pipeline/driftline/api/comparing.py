"""Runs one recipe with each of several methods, after checking that the comparison is fair."""

from collections.abc import Mapping
from typing import Any

from driftline.core import progress
from driftline.core.errors import BadInputError, DriftlineError
from driftline.executor.plan import Project
from driftline.executor.runner import Runner
from driftline.reports.comparison import Comparison, MethodResult
from driftline.reports.summaries import evaluation_title
from driftline.stages.evaluate import with_all_figures
from driftline.stages.evaluate.attempts import decodings, sampler


def compare(runners: Mapping[str, Runner]) -> Comparison:
    """Takes a runner for each method. A method that fails does not stop the others."""
    _require_comparable({method: runner.project for method, runner in runners.items()})
    title, results = "No method finished.", []
    for method, runner in runners.items():
        progress.say(f"compare: {method}")
        try:
            runner.run()
        except DriftlineError as error:
            progress.warn(f"{method} failed: {error}")
            results.append(MethodResult(method, error=str(error)))
            failure = error
            continue
        steps = runner.project.steps()
        counted = (s for s in steps if not (s.is_preparation and s.stage == "evaluate"))
        needed = [step.artifact for step in counted if step.artifact and step.is_needed]
        needed[-1] = with_all_figures(needed[-1], runner.project.recipe)
        results.append(MethodResult.of(method, needed))
        title = evaluation_title(needed[-1].manifest)
    if all(result.error for result in results):
        raise failure
    return Comparison(title, results)


def _require_comparable(projects: Mapping[str, Project]) -> None:
    first, expected = next(iter(projects.items()))
    for method, project in projects.items():
        if name := difference_between(expected, project):
            raise BadInputError(
                f"The settings under `methods` give {first} and {method} a different {name}, so "
                "their results cannot be compared. Set it once, outside `methods`."
            )


def difference_between(first: Project, second: Project, but: str = "") -> str | None:
    """The name of a condition, if any, that makes their evaluations incomparable."""
    expected, found = _conditions(first), _conditions(second)
    return next((name for name in found if name != but and found[name] != expected[name]), None)


def _conditions(project: Project) -> dict[str, Any]:
    recipe = project.recipe
    project.require_training("A comparison")
    if not recipe.evaluates:
        raise BadInputError("Methods are compared by their evaluations. Set evaluate.tasks.")
    table, decoding = next(iter(decodings(recipe).items()))
    return {
        "policy": recipe.policy,
        "seed": recipe.seed,
        "set of tasks": (recipe.tasks, recipe.trajectories, recipe.evaluate.tasks),
        "evaluation (`evaluate` takes what it leaves out from `sample`)": (
            table,
            decoding.contents(project.store.lookups),
            sampler(recipe).identity(),
            recipe.metric.contents(project.store.lookups),
            recipe.metric.passing,
        ),
    }
