"""The sample stage: a policy plays one round's training tasks, and the validation tasks."""

from functools import partial

from driftline.methods.datasets.imitation import Imitation
from driftline.rollouts.collection import collect
from driftline.stages.sample import demonstrations
from driftline.stages.shared import logs, released
from driftline.stages.shared.planning import Context, Planned, Round
from driftline.store.artifacts import Draft
from driftline.store.jobs import Job


def plan(this: Round) -> Planned:
    recipe, release = this.recipe, this.recipe.release
    if recipe.trajectories:
        make = partial(released.sample_job, release) if release else logs.sample_job
        return {"sample": this.add(make, {})}
    plays = not recipe.imitates_demonstrations
    samples = {"sample": this.add(job, this["curriculum"], policy=this.policy, needed=plays)}
    if recipe.rounds.previous and this.before:
        earlier, policy = partial(job, previous=True), this.before.policy
        samples["previous"] = this.add(earlier, {}, "previous", policy=policy, needed=plays)
    meets_experts = recipe.pair.rule == "expert" and not isinstance(recipe.dataset, Imitation)
    if recipe.has_demonstrations and (meets_experts or not plays):
        needed = not plays or recipe.pairs_with_experts
        samples["demonstrations"] = this.add(
            demonstrations.job, {}, "demonstrations", policy=this.start, needed=needed
        )
    return samples


def job(context: Context, *, previous: bool = False) -> Job:
    """With `previous`, the policy is the one that sampled the round before."""
    recipe, origin = context.recipe, "previous" if previous else None
    per_task = recipe.rounds.previous if previous else recipe.sample.per_task
    label, branching = "sample previous" if previous else "sample", recipe.sample.branching
    rollouts = context.rollouts(label, "sample", per_task, origin=origin, branching=branching)

    def build(draft: Draft) -> None:
        pilot, tasks = context.inputs.get("pilot"), context.tasks_of_the_round()
        rows = pilot.read("pilot").to_pylist() if pilot else []
        counts = {row["task_id"]: row["rollouts"] for row in rows}
        collect(rollouts, tasks, draft, watch=context.round == 1, counts=counts)
        draft.details["tasks_played"] = len(tasks) - list(counts.values()).count(0)

    return context.sampling_job("sample", rollouts, build)
