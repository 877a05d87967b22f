"""Running what is missing, in order, after the checks that it calls for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from driftline import checks, progress
from driftline.graph import Step
from driftline.plan import STAGES, Project
from driftline.reports.summaries import stage_summary
from driftline.store.artifacts import Artifact
from driftline.store.rows import read_tasks
from driftline.worker import Order, run_in_worker


@dataclass(frozen=True)
class Runner:
    project: Project
    dispatch: Callable[[Order], None] = run_in_worker

    def check(self, stages: Sequence[str] = STAGES) -> Artifact:
        """Builds the tasks, and checks all that `stages` will need of them and of the recipe."""
        project = self.project
        task_set = project.store.build(project.tasks_job)
        task_set.require_whole()
        tasks = read_tasks(task_set)
        checks.check_splits(project.recipe, tasks, stages)
        if "train" in stages and project.recipe.train.method == "on_policy_sft":
            stages = [*stages, "sample"]
        if project.warm_start:
            earlier = project.store.build(project.warm_start.tasks_job)
            checks.check_warm_start(tasks, read_tasks(earlier, "train"))
        if {"sample", "score", "evaluate"} & set(stages):
            checks.check_gold_answers(project.recipe, tasks)
        if {"sample", "evaluate"} & set(stages):  # training alone checks itself as it starts
            self.dispatch(Order(project.text, project.store.root, task_set, check=stages))
        return task_set

    def run(self, until: str = STAGES[-1]) -> None:
        project = self.project
        task_set: Artifact | None = None
        if project.warm_start and until != "tasks" and project.policy is None:
            task_set = self.check([step.stage for step in project.steps(until)])
            progress.say(f"{project.warm_start.text.path.name} trains this recipe's policy first")
            Runner(project.warm_start, self.dispatch).run("train")
            progress.say(f"{project.text.path.name} goes on from that model")
        announced: set[str] = set()
        built: set[str] = set()
        while True:
            steps = project.steps(until)
            self._announce(steps, announced, built)
            job = next((step.job for step in steps if step.artifact is None), None)
            if job is None:
                return
            if job.stage != "tasks" and task_set is None:
                task_set = self.check([step.stage for step in steps if step.artifact is None])
            built.add(job.key)
            if task_set and job.holds_model:
                self.dispatch(Order(project.text, project.store.root, task_set, build=job.key))
            else:
                project.store.build(job)

    @staticmethod
    def _announce(steps: list[Step], announced: set[str], built: set[str]) -> None:
        for step in steps:
            if step.artifact and not step.is_preparation:
                manifest = step.artifact.manifest
                if manifest.key not in announced:
                    step.artifact.require_whole()
                    announced.add(manifest.key)
                    when = f"{manifest.seconds:.0f} s" if manifest.key in built else "already done"
                    label = f"{step.stage} {step.name}" if step.name else step.stage
                    if steps[-1].round > 1 and step.stage != "tasks":
                        label = f"round {step.round}, {label}"
                    progress.say(f"{label}: {stage_summary(manifest)} ({when})")
