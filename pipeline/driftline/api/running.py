"""The verbs that check and run a recipe."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from driftline.api import comparing
from driftline.api.arguments import Location, Overrides, in_store, opened
from driftline.core import progress
from driftline.core.errors import BadInputError, require_known, suggest
from driftline.derive.gains import loss_warning
from driftline.executor.estimate import StageEstimate
from driftline.executor.plan import StageStatus
from driftline.executor.runner import RESCORING, Runner
from driftline.methods import BUILT_IN, COMPARED
from driftline.models.hardware import Hardware
from driftline.recipe.loading import RecipeText
from driftline.releases.retraining.cycle import Cycle, CycleResult
from driftline.releases.retraining.fingerprints import extra_evaluations
from driftline.reports.comparison import Comparison
from driftline.reports.summaries import evaluation_table, rounds_table
from driftline.stages import LAST, STAGES
from driftline.stages.evaluate import with_all_figures


@dataclass(frozen=True)
class RunResult:
    stages: list[StageStatus]
    model: Path | None
    """The trained model's folder, if the run went that far."""
    evaluation: dict[str, Any] | None
    """Each evaluation table's metrics, if the run went that far."""
    report: str
    """What the command line prints."""


def init(name: str = "quickstart", *, folder: Location = ".") -> Path:
    """Writes a shipped recipe to `folder`, with any files that it names, and returns its path.

    It overwrites nothing.
    """
    files = {file.name: file for file in (resources.files("driftline") / "recipes").iterdir()}
    shipped = sorted(file.removesuffix(".yaml") for file in files if file.endswith(".yaml"))
    name = name.removesuffix(".yaml")
    if name not in shipped:
        raise BadInputError(f"No shipped recipe is named '{name}'. {suggest(name, shipped)}")
    settings = str(yaml.safe_load(files[f"{name}.yaml"].read_bytes()))
    named = [file for file in files if file.endswith((".py", ".yaml")) and f"'{file}" in settings]
    paths = [Path(folder, file) for file in (f"{name}.yaml", *sorted(named))]
    if taken := next(filter(Path.exists, paths), None):
        raise BadInputError(f"{taken} already exists. Move or delete it first.")
    for path in paths:
        try:
            with path.open("xb") as file:
                file.write(files[path.name].read_bytes())
        except OSError as error:
            raise BadInputError(
                f"Cannot write {path} ({error.strerror}). Use another folder."
            ) from error
    return paths[0]


def check(
    recipe: Location, *, overrides: Overrides = None, store: Location | None = None
) -> dict[str, int]:
    """Validates the recipe, its data and the chat template, and returns the counts of tasks.

    Raises BadInputError on the first problem. It loads no weights.
    """
    with opened(recipe, overrides, store) as project:
        if known := project.store.find(project.tasks_job):  # a new one warns as it is built
            for warning in known.manifest.warnings:
                progress.warn(warning)
        for method in (project.recipe.methods or {}).keys() - {project.recipe.train.method.kind}:
            try:
                text = RecipeText.read(Path(recipe), _with_method(overrides, method))
                text.validate(project.store.root)
            except BadInputError as error:
                progress.warn(f"With the method {method}, the recipe would be refused. {error}")
        counts = Runner(project).check().manifest.counts
        for further in extra_evaluations(project).values():
            Runner(further).check(["evaluate"])
        return counts


def estimate(
    recipe: Location,
    *,
    gpus: str | None = None,
    overrides: Overrides = None,
    store: Location | None = None,
) -> list[StageEstimate]:
    """Each stage's tokens, memory and time, on this machine or on `gpus`, such as "8x80".

    It reads the tasks and the models' configs, and no weights.
    """
    hardware = Hardware.here() if gpus is None else Hardware.named(gpus)
    with opened(recipe, overrides, store) as project:
        from driftline.executor.estimate import fitting, stages  # which import torch

        task_set = project.build_tasks()
        return fitting.estimate(stages.StageCosts(project, task_set, hardware))


def run(
    recipe: Location,
    *,
    until: str | None = None,
    overrides: Overrides = None,
    store: Location | None = None,
) -> RunResult:
    """Runs whatever is missing, up to and including the stage `until`."""
    last = until or LAST
    require_known("stage", last, STAGES)
    with opened(recipe, overrides, store) as project:
        Runner(project).run(last)
        stages = project.status(last)
        artifacts = [with_all_figures(one, project.recipe) for one in project.artifacts(last)]
    done = {artifact.manifest.stage: artifact for artifact in artifacts}  # of the last round
    model, evaluation = done.get("train"), done.get("evaluate")
    outcome = f"model: {model.path}" if model else f"{last}: {done[last].path}"
    if project.recipe.evaluate.model:
        outcome = f"`trained` is {project.recipe.evaluate.model}\n{outcome}"
    if last == "evaluate" and not evaluation:
        progress.say("evaluate: skipped, since the logs come with no evaluate.tasks")
    rounds = [artifact.manifest for artifact in artifacts if artifact.manifest.stage == "evaluate"]
    tables = [rounds_table(rounds)] if len(rounds) > 1 else []
    tables += [evaluation_table(evaluation.manifest)] if evaluation else []
    if evaluation and (warning := loss_warning(evaluation.manifest)):
        tables.append(f"warning: {warning}")
    return RunResult(
        stages=stages,
        model=model.path if model else None,
        evaluation=evaluation.manifest.details if evaluation else None,
        report="\n\n".join([*tables, outcome]),
    )


def evaluate(
    recipe: Location,
    model: Location,
    *,
    overrides: Overrides = None,
    store: Location | None = None,
) -> RunResult:
    """Runs the recipe's evaluation with any model in the trained one's place. It trains nothing."""
    name = str(Path(model).absolute() if Path(model).is_dir() else model)
    overrides = {**(overrides or {}), "evaluate.model": name}
    with opened(recipe, overrides, store) as project:
        if not project.recipe.evaluates:
            raise BadInputError("These logs come with no tasks to play. Set evaluate.tasks.")
        if project.warm_start and project.policy is None:
            raise BadInputError(
                f"The reference is the model of {project.warm_start.text.path.name}, which is not "
                "trained yet. Run that recipe, or name another with --set policy.model=NAME."
            )
    return run(recipe, overrides=overrides, store=store)


def compare(
    recipe: Location,
    methods: Sequence[str] | None = None,
    *,
    overrides: Overrides = None,
    store: Location | None = None,
) -> Comparison:
    """Runs the recipe with each method, by default the five main ones, sharing what they can."""
    runners: dict[str, Runner] = {}
    for method in methods or COMPARED:
        if ":" not in method:
            require_known("method", method, BUILT_IN)
        with opened(recipe, _with_method(overrides, method), store) as project:
            runners[method] = Runner(project)
    with in_store(store):
        return comparing.compare(runners)


def status(
    recipe: Location, *, overrides: Overrides = None, store: Location | None = None
) -> list[StageStatus]:
    """Each stage's state, key and path. There is an entry for each round and each scorer."""
    with opened(recipe, overrides, store) as project:
        if any(step.correction for step in project.steps()[1:]):
            progress.warn(f"Some scores are out of date: {RESCORING}")
        return project.status()


def retrain(
    recipe: Location, *, overrides: Overrides = None, store: Location | None = None
) -> CycleResult:
    """Runs one retraining cycle. A refused candidate is not an error: see the `outcome`."""
    with in_store(store) as root:
        return Cycle(RecipeText.read(Path(recipe), overrides or {}), root).run()


def rollback(
    recipe: Location, *, overrides: Overrides = None, store: Location | None = None
) -> CycleResult:
    """Restores the champion before the current one."""
    with in_store(store) as root:
        return Cycle(RecipeText.read(Path(recipe), overrides or {}), root).roll_back()


def _with_method(overrides: Overrides, method: str) -> dict[str, Any]:
    """Sets the method last, so that no override of the whole `train` section undoes it."""
    others = {key: value for key, value in (overrides or {}).items() if key != "train.method"}
    return others | {"train.method": method}
