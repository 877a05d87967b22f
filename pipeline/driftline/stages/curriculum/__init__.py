"""The curriculum stage: decides which tasks a round samples, and how often."""

from driftline.methods.datasets.base import score_input
from driftline.stages.curriculum import pilot, revisions, trials, variants
from driftline.stages.shared.planning import Planned, Round


def plan(this: Round) -> Planned:
    recipe, policy, before = this.recipe, this.policy, this.before
    if before and recipe.curriculum.derives_tasks:
        scores = before.outputs["score"]
        outcome = scores[score_input(recipe.reward_scorer, "sample")]
        earlier = {"sample": scores["readable sample"], "scores": outcome, **before.derived_tasks}
        made = this.add(revisions.job, earlier, "revisions", policy=policy)
        this.derived_tasks = {"derived tasks": made}
    if recipe.variants:
        this.derived_tasks = {"derived tasks": variants.plan(this, recipe.variants)}
    if not recipe.curriculum.pilot or recipe.imitates_demonstrations:
        return {}
    context = this.context({}, policy)
    playing = context and trials.attempts_job(context, recipe.curriculum.pilot)
    attempts = this.prepare("pilot attempts", playing) if playing else None
    return {"pilot": this.add(pilot.job, {"attempts": attempts}, "pilot")}
