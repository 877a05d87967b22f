"""Which artifacts a recipe stands for, and which of them exist. Planning loads no model."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

from driftline.models.policy import Policy
from driftline.recipe.loading import RecipeText
from driftline.stages import evaluate, sample, score, tasks, train, weigh
from driftline.store.artifacts import Artifact
from driftline.store.jobs import Job, Store

STAGES = ("tasks", "sample", "score", "weigh", "train", "evaluate")
State = Literal["done", "partial", "missing"]


@dataclass(frozen=True)
class Step:
    """One artifact of a stage. `job` is None until its inputs are done."""

    stage: str
    job: Job | None = None
    artifact: Artifact | None = None
    name: str | None = None
    is_preparation: bool = False
    """True for an artifact that the stage's own is made from."""


@dataclass(frozen=True)
class StageStatus:
    stage: str
    state: State
    key: str | None
    path: Path | None


class Project:
    """A recipe together with the store that holds its artifacts."""

    def __init__(self, text: RecipeText, store: Path) -> None:
        self.text = text
        self.recipe = text.validate()
        self.store = Store(store)

    @cached_property
    def policy(self) -> Policy:
        return Policy.pin(self.recipe.policy, self.store.lookups)

    @cached_property
    def tasks_job(self) -> Job:
        """Made once, so that a source which grows during a run does not restart it."""
        return tasks.job(self.recipe.tasks, self.store.lookups)

    def steps(self, until: str = STAGES[-1], known_tasks: Artifact | None = None) -> list[Step]:
        """The steps in running order, as the store stands now."""
        wanted = STAGES[: STAGES.index(until) + 1]
        steps = self._steps(known_tasks)
        # The tasks alone need no policy, which it can take the network to resolve.
        return [next(steps)] if until == "tasks" else [s for s in steps if s.stage in wanted]

    def _steps(self, known_tasks: Artifact | None) -> Iterator[Step]:
        recipe = self.recipe
        task_set = known_tasks or self.store.find(self.tasks_job)
        yield Step("tasks", None if known_tasks else self.tasks_job, task_set)

        sampled = yield from self._step(
            "sample", lambda t: sample.job(recipe, self.policy, t), task_set
        )
        scores = {}
        for name, verifier in recipe.scorers.items():
            make = partial(score.job, name, verifier, recipe.score.max_failure_rate)
            scores[name] = yield from self._step("score", make, task_set, sampled, name=name)
        make = partial(weigh.job, recipe.weigh)
        weights = yield from self._step(
            "weigh", make, task_set, sampled, scores[recipe.reward_scorer]
        )
        model = yield from self._step(
            "train",
            lambda *inputs: train.job(recipe, self.policy, *inputs),
            task_set,
            sampled,
            weights,
        )
        if task_set and model:
            yield from self._evaluation_steps(task_set, model)
        else:
            yield Step("evaluate")

    def status(self, until: str = STAGES[-1]) -> list[StageStatus]:
        """One entry for each stage, and for each scorer in the score stage."""
        entries = []
        prepared = False
        for step in self.steps(until):
            folder = self.store.folder(step.job) if step.job else None
            started = folder is not None and folder.is_dir() and any(folder.iterdir())
            if step.is_preparation:
                prepared |= started
            else:
                state: State = (
                    "done" if step.artifact else "partial" if started or prepared else "missing"
                )
                entries.append(
                    StageStatus(step.stage, state, folder.name if folder else None, folder)
                )
        return entries

    def artifacts(self, until: str = STAGES[-1]) -> list[Artifact]:
        """The finished artifacts of the stages themselves."""
        return [
            step.artifact for step in self.steps(until) if step.artifact and not step.is_preparation
        ]

    def _evaluation_steps(self, task_set: Artifact, model: Artifact) -> Iterator[Step]:
        jobs = evaluate.attempt_jobs(self.recipe, self.policy, task_set, model)
        attempts = {}
        for name, job in jobs.items():
            if found := self.store.find(job):
                attempts[name] = found
            yield Step("evaluate", job, found, name, is_preparation=True)
        if len(attempts) == len(jobs):
            job = evaluate.job(self.recipe, task_set, model, attempts)
            yield Step("evaluate", job, self.store.find(job))
        else:
            yield Step("evaluate")

    def _step(
        self,
        stage: str,
        make: Callable[..., Job],
        *inputs: Artifact | None,
        name: str | None = None,
    ) -> Generator[Step, None, Artifact | None]:
        """Yields a step, and returns its artifact for the steps that follow."""
        job = make(*inputs) if all(inputs) else None
        artifact = self.store.find(job) if job else None
        yield Step(stage, job, artifact, name)
        return artifact
