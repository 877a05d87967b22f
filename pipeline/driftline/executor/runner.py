"""Runs a project's unfinished steps in order, after checking what those steps need."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path

from driftline.core import progress
from driftline.core.errors import BadInputError, DriftlineError
from driftline.derive.gains import loss_warning
from driftline.distributed.cluster import check_cluster
from driftline.executor.checks import data as checks
from driftline.executor.gc_roots import folders_used, record_latest_run
from driftline.executor.plan import Project
from driftline.executor.worker import WorkerRequest, reusing_workers, run_in_worker
from driftline.scorers.cases import CaseReader
from driftline.stages import LAST, STAGES, up_to
from driftline.stages.shared.planning import Step
from driftline.stages.shared.summary import stage_summary
from driftline.store.artifacts import Artifact
from driftline.store.claims import Claim, Owner
from driftline.store.manifests import Manifest
from driftline.store.releases import release_in
from driftline.store.rows import read_tasks, stream_tasks

RESCORING = (
    "the verifier has been corrected, so a run scores the stored samples again. If scores change, "
    "so does the model, which then plays its evaluation and any later round anew."
)


@dataclass(frozen=True)
class Runner:
    project: Project
    dispatch: Callable[[WorkerRequest], None] = run_in_worker
    claim: Claim | None = None
    """Protects the run's artifacts from `gc`. Pass one to keep them protected after the run."""
    owner: Owner | None = None
    """The name under which `gc` keeps this run's artifacts. By default, the recipe's."""
    built: set[str] = field(default_factory=set)
    """The keys of what this runner or a copy of it has built, and not yet announced."""

    def check(self, stages: Collection[str] = STAGES.keys()) -> Artifact:
        """Builds the tasks, and checks all that `stages` will need of them and of the recipe."""
        if self.claim is None:
            with Claim(self.project.store) as claim:
                return replace(self, claim=claim).check(stages)
        project, store = self.project, self.project.store
        task_set = self._build_tasks(project)
        recipe = project.settled(task_set)
        due = {stage for stage in stages if stage != "evaluate" or recipe.evaluates}
        checks.check_plugins(recipe)
        if recipe.trajectories:
            checks.check_logs(recipe, task_set, due)
            due.discard("sample")
        has_pilot = "curriculum" in due and (recipe.curriculum.pilot or recipe.variants)
        if has_pilot or ("train" in due and recipe.dataset.is_online):
            due |= {"sample", "score"}  # these stages sample and score on their own
        if address := recipe.replicas.cluster_for(due):
            check_cluster(address)
        for critic in project.critics.values():
            if "score" in due and critic.model is None:
                replace(self, project=critic).check(up_to("train"))
        if "filter" in due:
            checks.check_filter(recipe, store.lookups)
        checks.check_splits(recipe, task_set.manifest.counts, due)
        if project.warm_start:
            earlier = self._build_tasks(project.warm_start)
            held_out, seen = read_tasks(task_set, "holdout"), stream_tasks(earlier, "train")
            checks.check_unseen(held_out, seen, "The recipe in policy.model")
        evaluated = read_tasks(task_set, recipe.evaluate.split) if "evaluate" in due else []
        if "evaluate" in due and recipe.evaluate.tasks:
            evaluated = read_tasks(self._build_tasks(project, of_evaluation=True))
            checks.check_unseen(evaluated, stream_tasks(task_set, "train"), "This recipe")
        if "evaluate" in due and (release := release_in(Path(recipe.policy.model))):
            checks.check_unseen(evaluated, checks.tasks_behind(release, store.root), "policy.model")
        scored = CaseReader(task_set).distinct_tasks() if "score" in due else stream_tasks(task_set)
        checks.check_scoring(recipe, store.lookups, scored, evaluated, due)
        # Training checks its own settings as it starts, so only risky setups need a worker here.
        is_risky = recipe.train.method.is_users_own or not recipe.train.launch.is_alone
        checks_training = "train" in due and is_risky
        # Logs are never sampled, so the chat template is checked before they are tokenized.
        is_tokenized = recipe.trajectories and "tokenize" in due
        if is_tokenized and "model" in recipe.policy.model_fields_set and not project.warm_start:
            try:
                project.pin_policy()
            except BadInputError as error:  # the stages before tokenize can do without it
                progress.warn(f"The policy's dialect cannot be checked. {error}")
        if {"sample", "evaluate"} & due or ((checks_training or is_tokenized) and project.policy):
            self.dispatch(WorkerRequest(project.text, store.root, task_set, check=sorted(due)))
        return task_set

    def _build_tasks(self, project: Project, *, of_evaluation: bool = False) -> Artifact:
        is_new = not of_evaluation and not project.store.find(project.tasks_job)
        task_set = project.build_tasks(of_evaluation=of_evaluation, claim=self.claim)
        if is_new:
            self.built.add(task_set.manifest.key)
        task_set.require_intact()
        return task_set

    def hold(self, plan: Callable[[], list[Step]]) -> list[Step]:
        """Returns the planned steps, which must be finished, and claims them against `gc`."""
        assert self.claim
        self.claim.add(folders_used(self.project.store, plan()))
        steps = plan()
        if not all(step.artifact for step in steps):
            raise DriftlineError("An artifact was removed just as it was needed. Run again.")
        return steps

    def run(self, until: str = LAST) -> None:
        self._run(lambda: self.project.steps(until), self.project.needs_policy(until))

    def run_data(self) -> None:
        self._run(self.project.data_steps, self.project.needs_policy("pair"))

    @reusing_workers()
    def _run(self, plan: Callable[[], list[Step]], needs_policy: bool) -> None:
        if self.claim is None:
            with Claim(self.project.store) as claim:
                return replace(self, claim=claim)._run(plan, needs_policy)
        project = self.project
        task_set: Artifact | None = None
        if project.warm_start and needs_policy and project.policy is None:
            self.claim.add(folders_used(project.store, plan()))
            task_set = self.check([step.stage for step in plan()])
            progress.say(f"{project.warm_start.text.path.name} trains this recipe's policy first")
            replace(self, project=project.warm_start, owner=None).run("train")
            progress.say(f"{project.text.path.name} goes on from that model")
        elif needs_policy and not project.warm_start:
            project.pin_policy()
        for name, critic in project.critics.items():
            if critic.model is None and any(step.stage == "score" for step in plan()):
                self.claim.add(folders_used(project.store, plan()))
                task_set = task_set or self.check([step.stage for step in plan()])
                progress.say(f"{critic.text.path.name} trains the model of the scorer {name} first")
                replace(self, project=critic, owner=None).run("train")
        announced: set[str] = set()
        while True:
            steps = plan()
            job = next((step.due for step in steps if not step.is_final), None)
            if job and self.claim.add(folders_used(project.store, steps)):
                continue  # `gc` may have removed one just before it was claimed, so plan again
            record_latest_run(project, steps, self.owner)
            self._announce(steps, announced)
            if job is None:
                return None
            if job.stage != "tasks" and task_set is None:
                task_set = self.check([step.stage for step in steps if not step.is_final])
            self.built.add(job.key)
            if job.stage != "tasks" and any(step.correction is job for step in steps):
                progress.say(f"{job.stage}: {RESCORING}")
            if task_set and job.holds_model:
                where = project.text, project.store.root, task_set
                self.dispatch(WorkerRequest(*where, build=job.key, launch=job.launch))
            else:
                project.store.build(job)

    def _announce(self, steps: list[Step], announced: set[str]) -> None:
        for step in takewhile(lambda step: not step.correction, steps):
            if step.artifact and not step.is_preparation:
                manifest = step.artifact.manifest
                if manifest.key not in announced:
                    step.artifact.require_intact(quick=True)
                    announced.add(manifest.key)
                    is_new = manifest.key in self.built
                    self.built.discard(manifest.key)
                    when = f"{manifest.seconds:.0f} s" if is_new else "already done"
                    label = step.label(rounds=steps[-1].round)
                    progress.say(f"{label}: {stage_summary(manifest)} ({when})")
                    for warning in _warnings_about_the_model(manifest, is_new):
                        progress.warn(warning)


def _warnings_about_the_model(manifest: Manifest, is_new: bool) -> list[str]:
    """Warnings about a model apply for as long as it is used, so every run repeats them."""
    if manifest.stage == "evaluate" and (loss := loss_warning(manifest)):
        return [loss]
    return manifest.warnings if manifest.stage == "train" and not is_new else []
