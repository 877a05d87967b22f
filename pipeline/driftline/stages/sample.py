"""The sample stage: the reference policy plays the training and validation tasks."""

from driftline.hashing import digest, uniform_from
from driftline.models.policy import Policy
from driftline.recipe.sections import Recipe
from driftline.rollouts.collection import Rollouts, collect
from driftline.store.artifacts import Artifact, Draft
from driftline.store.jobs import Job
from driftline.store.rows import read_tasks


def job(recipe: Recipe, policy: Policy, tasks: Artifact) -> Job:
    settings = recipe.sample
    rollouts = Rollouts(
        label="sample",
        policy=policy,
        sampler=settings.sampler,
        spec=settings.rollout_spec(),
        stream=(recipe.seed, "sample"),
        tasks_per_shard=settings.tasks_per_shard,
    )

    def build(draft: Draft) -> None:
        chosen = read_tasks(tasks, "train", "validation")
        # Mixed, so that the first shard's warnings speak for the whole source.
        chosen.sort(key=lambda task: uniform_from("order", task.task_id))
        collect(rollouts, chosen, draft, watch=True)

    spec = rollouts.identity() | {"tasks_per_shard": settings.tasks_per_shard}
    family = digest(rollouts.identity())
    return Job("sample", 1, spec, build, {"tasks": tasks}, family, holds_model=True)
