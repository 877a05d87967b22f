"""`driftline sweep`: a grid of settings and seeds, trained on one sample and ranked on validation.

Every run is an ordinary one with overrides, so a sweep resumes and shares work as they do.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from driftline.api.arguments import Location, Overrides, in_store
from driftline.api.comparing import difference_between
from driftline.core import progress
from driftline.core.errors import BadInputError, DriftlineError
from driftline.core.hashing import digest
from driftline.core.secrets import redacted
from driftline.derive.significance import interval_over_seeds
from driftline.executor.plan import Project, artifacts_of
from driftline.executor.runner import Runner
from driftline.executor.worker import WorkerRequest, reusing_workers, run_in_worker
from driftline.recipe.evaluation import PLAIN
from driftline.recipe.loading import RecipeText
from driftline.reports.sweeps import Sweep, SweepResult
from driftline.stages.evaluate import judged_values
from driftline.store.claims import Claim, forget_runs

Grid = Mapping[str, Sequence[Any]]

_MAX_RUNS = 1000


def sweep(
    recipe: Location,
    grid: Grid,
    *,
    seeds: int = 3,
    holdout: bool = False,
    overrides: Overrides = None,
    store: Location | None = None,
) -> Sweep:
    """Trains each combination of the grid's values with several seeds, and ranks them.

    `holdout` also reports each on the holdout, which never decides the order.
    """
    with in_store(store) as root:
        splits = ("validation", "holdout") if holdout else ("validation",)
        return Sweeper(Path(recipe), dict(overrides or {}), root, seeds, splits).run(grid)


@dataclass(frozen=True)
class _Played:
    """One run's values on each task of a split."""

    reference: np.ndarray
    trained: np.ndarray
    is_graded: bool


@dataclass(frozen=True)
class Sweeper:
    recipe: Path
    overrides: dict[str, Any]
    store: Path
    seeds: int
    splits: tuple[str, ...] = ("validation",)
    dispatch: Callable[[WorkerRequest], None] = run_in_worker

    def run(self, grid: Grid) -> Sweep:
        points = self._points(grid)
        projects = [self._project(point) for point in points]  # so that none fails hours later
        self._require_comparable(points, projects)
        played: list[dict[str, list[_Played]]] = []
        results: list[SweepResult] = []
        parts: list[str] = []
        with reusing_workers(), Claim(projects[0].store) as claim:
            for split in self.splits:
                Runner(_on(split, projects[0]), self.dispatch, claim).check(["evaluate"])
            for number, (point, project) in enumerate(zip(points, projects, strict=True), start=1):
                result = SweepResult(redacted(point), self.seeds)
                progress.say(f"sweep {number} of {len(points)}: {result.label}")
                try:
                    played.append(own := self._play(project, claim, parts))
                except DriftlineError as error:
                    progress.warn(f"{result.label} failed: {error}")
                    results.append(replace(result, error=str(error)))
                    failure = error
                    continue
                figures = {split: _figures(runs) for split, runs in own.items()}
                results.append(
                    replace(result, **figures["validation"], holdout=figures.get("holdout"))
                )
            if not played:
                raise failure
            forget_runs(projects[0].store, self._owner, but=parts)
        found = _ranked(results, played)
        found.save(self.store, projects[0].recipe.name)
        return found

    @property
    def _owner(self) -> object:
        return "sweep", str(self.recipe.resolve())

    def _points(self, grid: Grid) -> list[dict[str, Any]]:
        if self.seeds < 1:
            raise BadInputError(f"--seeds {self.seeds}: give 1 or more.")
        for key, values in grid.items():
            if key in ("seed", "training_seed", "name") or key.partition(".")[0] == "evaluate":
                raise BadInputError(
                    f"--grid {key}: a grid varies training, and --seeds its seed. Use --set."
                )
            if isinstance(values, str) or not values:
                raise BadInputError(f"--grid {key}: give a list of values, as in {key}=1,2.")
            if key in self.overrides:
                raise BadInputError(f"{key} is in both --grid and --set. Remove one.")
        if (runs := self.seeds * math.prod(map(len, grid.values()))) > _MAX_RUNS:
            raise BadInputError(
                f"The grid and its seeds make {runs:,} runs, over the limit of {_MAX_RUNS:,}. "
                "Sweep fewer settings at a time."
            )
        points = (dict(zip(grid, values, strict=True)) for values in product(*grid.values()))
        return list({repr(point): point for point in points}.values())

    def _project(self, point: dict[str, Any]) -> Project:
        project = Project(RecipeText.read(self.recipe, self.overrides | point), self.store)
        project.require_training("A sweep")
        return project

    @staticmethod
    def _require_comparable(points: list[dict[str, Any]], projects: list[Project]) -> None:
        first = _on("validation", projects[0])
        for point, project in zip(points, projects, strict=True):
            if name := difference_between(first, _on("validation", project), but="policy"):
                raise BadInputError(
                    f"With {SweepResult(redacted(point), 0).label}, the grid changes the {name}, "
                    "so its results cannot be compared. Fix that with --set."
                )

    def _play(self, project: Project, claim: Claim, parts: list[str]) -> dict[str, list[_Played]]:
        played: dict[str, list[_Played]] = {split: [] for split in self.splits}
        for offset, split in product(range(self.seeds), self.splits):
            seed = project.recipe.seed_of_training + offset
            trial = _on(split, project).amended({"training_seed": seed})
            parts.append(part := digest(repr(redacted(trial.text.overrides))))
            runner = Runner(trial, self.dispatch, claim, (self._owner, part))
            runner.run()
            evaluation = artifacts_of(runner.hold(trial.steps), "evaluate")[-1]
            before, after = judged_values(evaluation)[1].values()
            played[split].append(_Played(before, after, evaluation.manifest.spec["is_graded"]))
        return played


def _on(split: str, project: Project) -> Project:
    """The project with its plain evaluation on that split. `evaluate.tasks` are of one only."""
    recipe = project.recipe
    overrides: dict[str, Any] = {"split": split, "budgets": []}
    if recipe.evaluate.split != split or not recipe.evaluate.tasks:
        overrides["tasks"] = None
        if recipe.trajectories and not recipe.evaluate.environment:
            overrides["environment"] = {}  # so that the logs' own prompts are played
    return project.amended(PLAIN | {f"evaluate.{key}": value for key, value in overrides.items()})


def _figures(runs: Sequence[_Played]) -> dict[str, Any]:
    values = np.stack([run.trained for run in runs])
    interval = interval_over_seeds(values)
    if not runs[0].is_graded:
        interval = {name: min(max(share, 0.0), 1.0) for name, share in interval.items()}
    return {**interval, "by_seed": values.mean(axis=1).tolist()}


def _ranked(results: list[SweepResult], played: Sequence[Mapping[str, list[_Played]]]) -> Sweep:
    tasks, reference = {}, {}
    for split, (first, *_) in played[0].items():
        means = {float(own[split][0].reference.mean()) for own in played}
        tasks[split], reference[split] = (
            len(first.trained),
            means.pop() if len(means) == 1 else None,
        )
    best_first = sorted(results, key=lambda one: math.inf if one.mean is None else -one.mean)
    return Sweep(best_first, first.is_graded, tasks, reference)
