"""What a stage's `plan` is given, and what each of its jobs is made from."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from driftline.core.records import Task
from driftline.methods.datasets.base import score_input
from driftline.models.chat import Chat
from driftline.models.policy import Policy
from driftline.recipe.sections import Recipe
from driftline.rollouts.collection import in_sampling_order
from driftline.rollouts.shards import Rollouts
from driftline.stages import STAGES, Stage
from driftline.store.artifacts import Artifact, Draft
from driftline.store.jobs import Job, Store
from driftline.store.rows import read_tasks

Planned = dict[str, Artifact | None]
"""Artifacts by their names as inputs. None stands for one that is not done yet."""
PolicyToRun = Policy | Literal[False] | None
"""None if the policy is not known yet, and False for a job that runs no policy."""


@dataclass(frozen=True)
class Context:
    """All that a job is made from."""

    recipe: Recipe
    store: Store
    round: int
    is_last: bool
    inputs: Mapping[str, Artifact]
    """The `tasks`, and the other artifacts that the job reads."""
    given_policy: Policy | None = None

    @property
    def policy(self) -> Policy:
        assert self.given_policy, "this job was planned without one"
        return self.given_policy

    @property
    def inputs_and_policy(self) -> dict[str, Artifact]:
        """The inputs of a job that runs the policy, whose weights may be an artifact too."""
        return {**self.inputs, **self.policy.inputs}

    @property
    def longest_row(self) -> int:
        """The most tokens that a trained row may have. Imported ones can exceed the context."""
        context_limit = Chat.load(self.policy).context_limit
        return min(self.recipe.train.max_length or context_limit, context_limit)

    def rollouts(self, label: str, stream: str, per_task: int, **more: Any) -> Rollouts:
        """The policy's rollouts as the `sample` section sets them, with seeds from `stream`."""
        recipe, settings = self.recipe, self.recipe.sample
        return Rollouts(
            label=label,
            policy=self.policy,
            sampler=settings.sampler,
            spec=settings.rollout_spec(per_task=per_task),
            stream=(recipe.seed_of_training if recipe.dataset.is_online else recipe.seed, stream),
            tasks_per_shard=settings.tasks_per_shard,
            lookups=self.store.lookups,
            round=self.round,
            replicas=recipe.replicas.of("sample", settings.sampler.gpus_per_replica),
            max_failure_rate=recipe.score.max_failure_rate,
            **more,
        )

    def sampling_job(self, stage: str, rollouts: Rollouts, build: Callable[[Draft], None]) -> Job:
        """A job that samples the round's tasks."""
        selection = self.recipe.rounds.selection()
        return rollouts_job(stage, rollouts, build, self.inputs_and_policy, tasks=selection)

    def tasks_of_the_round(self) -> list[Task]:
        """The round's training tasks and all validation tasks, in sampling order.

        Any tasks that the curriculum has derived are added to them.
        """
        tasks = self.inputs["tasks"]
        training = in_sampling_order(read_tasks(tasks, "train"))
        chosen = self.recipe.rounds.tasks_of(self.round, training)
        chosen += read_tasks(derived) if (derived := self.inputs.get("derived tasks")) else []
        return in_sampling_order([*chosen, *read_tasks(tasks, "validation")])


def rollouts_job(
    stage: str,
    rollouts: Rollouts,
    build: Callable[[Draft], None],
    inputs: Mapping[str, Artifact],
    **selection: Any,
) -> Job:
    """`selection` says which tasks it plays. It can copy rows from any job that sampled alike."""
    family, service = rollouts.identity(), rollouts.service
    spec = family | selection | {"tasks_per_shard": rollouts.tasks_per_shard}
    return Job(stage, 2, spec, build, inputs, family, holds_model=True, service=service)


MakeJob = Callable[[Context], Job]


@dataclass(frozen=True)
class Step:
    """One artifact of a stage. `job` is None until its inputs are done."""

    stage: str
    job: Job | None = None
    artifact: Artifact | None = None
    name: str | None = None
    round: int = 1
    is_preparation: bool = False
    """True for an artifact that the stage's own is made from."""
    is_needed: bool = True
    """False if the recipe's method does not need the step, which then runs only when asked for."""
    correction: Job | None = None
    """The job that supersedes this finished one, and that the next run builds."""

    @classmethod
    def of(cls, stage: str, wanted: Job | None, store: Store, **more: Any) -> "Step":
        job, artifact = store.newest_finished(wanted) if wanted else (None, None)
        return cls(stage, job, artifact, correction=None if job is wanted else wanted, **more)

    @property
    def due(self) -> Job | None:
        """What a run must build for this step, once that is known."""
        return self.correction if self.artifact else self.job

    @property
    def jobs(self) -> list[Job]:
        return [job for job in (self.job, self.correction) if job]

    @property
    def is_final(self) -> bool:
        return self.artifact is not None and self.correction is None

    def label(self, rounds: int) -> str:
        own = f"{self.stage} {self.name}" if self.name else self.stage
        return f"round {self.round}, {own}" if rounds > 1 and self.stage != "tasks" else own


@dataclass
class Round:
    """One round, while its stages add their steps in turn."""

    recipe: Recipe
    store: Store
    tasks: Artifact | None
    start: Policy | None
    """The recipe's starting model."""
    policy: Policy | None
    """The model that this round samples from and trains."""
    number: int
    is_last: bool
    before: "Round | None"
    steps: list[Step]
    critics: Mapping[str, tuple[Policy | None, Artifact | None]]
    """For each scorer that names a recipe, that one's starting model and its trained one."""
    stage: Stage = STAGES["tasks"]
    """The stage that is being planned."""
    outputs: dict[str, Planned] = field(default_factory=dict)
    derived_tasks: Planned = field(default_factory=dict)
    """The round's own tasks, if it has any. Its jobs read them beside the recipe's."""

    def __getitem__(self, stage: str) -> Planned:
        assert stage in self.stage.inputs, f"add {stage} to the inputs of {self.stage.name}"
        return (
            self._as_filtered(self.outputs[stage])
            if stage in ("sample", "score")
            else self.outputs[stage]
        )

    def _as_filtered(self, planned: Planned) -> Planned:
        """For the stages after the filter, its copies stand in for the artifacts of their names."""
        copies = self.outputs.get("filter", {}) if "filter" in self.stage.inputs else {}
        return {name: copies.get(name, artifact) for name, artifact in planned.items()}

    @property
    def inputs(self) -> Planned:
        """All that the stage may read. Where names repeat, the later stage's artifact stands."""
        return {name: one for stage in self.stage.inputs for name, one in self[stage].items()}

    @property
    def samples(self) -> Planned:
        """The samples to derive weights and pairs from. Logs are tokenized only if need be."""
        return self["tokenize" if self.recipe.derives_from_tokens else "sample"]

    def scores(self, scorers: Collection[str], samples: Collection[str] = ("sample",)) -> Planned:
        wanted = {score_input(scorer, sample) for scorer in scorers for sample in samples}
        return {name: artifact for name, artifact in self["score"].items() if name in wanted}

    def add(
        self,
        make: MakeJob,
        inputs: Planned,
        name: str | None = None,
        *,
        policy: PolicyToRun = False,
        needed: bool = True,
    ) -> Artifact | None:
        """Adds a step, and returns its artifact if that is done."""
        context = self.context(inputs, policy)
        return self._step(make(context) if context else None, name=name, is_needed=needed)

    def prepare(self, name: str, job: Job) -> Artifact | None:
        """Like `add`, for an artifact that the stage's own is made from."""
        return self._step(job, name=name, is_preparation=True)

    def _step(self, job: Job | None, **more: Any) -> Artifact | None:
        self.steps.append(Step.of(self.stage.name, job, self.store, round=self.number, **more))
        return self.steps[-1].artifact

    def context(self, inputs: Planned, policy: PolicyToRun) -> Context | None:
        """A job's context, or None until all its inputs are done and the policy is known."""
        wanted = self._as_filtered({"tasks": self.tasks} | self.derived_tasks) | inputs
        done = {name: artifact for name, artifact in wanted.items() if artifact}
        if len(done) < len(wanted) or policy is None:
            return None
        return Context(self.recipe, self.store, self.number, self.is_last, done, policy or None)
