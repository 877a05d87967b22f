"""Which artifacts a recipe stands for, and which of them exist. Planning loads no model."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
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
        first = (
            Step("tasks", None, known_tasks) if known_tasks else self._step("tasks", self.tasks_job)
        )
        yield first
        task_set = first.artifact

        yield (step := self._step("sample", task_set and sample.job(recipe, self.policy, task_set)))
        sampled = step.artifact

        scores = {}
        for name, verifier in recipe.scorers.items():
            job = task_set and sampled and score.job(name, verifier, task_set, sampled)
            yield (step := self._step("score", job, name))
            scores[name] = step.artifact

        reward = scores[recipe.reward_scorer]
        job = task_set and sampled and reward and weigh.job(recipe.weigh, task_set, sampled, reward)
        yield (step := self._step("weigh", job))
        weights = step.artifact

        job = (
            task_set
            and sampled
            and weights
            and train.job(recipe, self.policy, task_set, sampled, weights)
        )
        yield (step := self._step("train", job))

        if task_set and step.artifact:
            yield from self._evaluation_steps(task_set, step.artifact)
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
                entries.append(StageStatus(step.stage, state, step.job and step.job.key, folder))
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
        ready = len(attempts) == len(jobs)
        yield self._step(
            "evaluate", evaluate.job(self.recipe, task_set, model, attempts) if ready else None
        )

    def _step(self, stage: str, job: Job | None, name: str | None = None) -> Step:
        return Step(stage, job, job and self.store.find(job), name)
