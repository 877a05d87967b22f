"""The group stage: scores become one reward for each of a task's trajectories."""

import polars as pl

from driftline.derive.groups import GroupSpec, grouped
from driftline.derive.reward import worst_values
from driftline.methods.datasets.groups import Outcomes
from driftline.recipe.sections import Recipe
from driftline.stages.shared import released
from driftline.stages.shared.planning import Context, Planned, Round
from driftline.stages.shared.selection import rewarded, write_choice
from driftline.store.artifacts import Draft
from driftline.store.jobs import Job
from driftline.store.rows import scan


def plan(this: Round) -> Planned:
    recipe = this.recipe
    inputs = {"sample": this.samples["sample"]} | this.scores(recipe.resolved_reward.passing)
    is_usual = _spec(recipe).identity() == GroupSpec().identity()
    is_given = is_usual and not recipe.has_its_own_weighing
    make = released.table_or(job, recipe, "groups", is_given)
    return {"group": this.add(make, inputs, needed="group" in recipe.dataset.needs)}


def _spec(recipe: Recipe) -> GroupSpec:
    """`Outcomes` are the same whatever the recipe's `group` section says."""
    is_binary = isinstance(recipe.dataset, Outcomes)
    return GroupSpec(reward="success", drop_uniform=True) if is_binary else recipe.group


def job(context: Context) -> Job:
    recipe, inputs, spec = context.recipe, context.inputs, _spec(context.recipe)
    reward, scorer = recipe.resolved_reward, recipe.reward_scorer
    passing, by_return = reward.passing[scorer], spec.reward == "return"

    def build(draft: Draft) -> None:
        rows = rewarded(inputs, scorer, reward if by_return else None)
        if not by_return:  # among scores below 0, the 0 of a cut-off reply would be a prize
            worst = worst_values(scan("scores", inputs), reward)[scorer]
            rows = rows.with_columns(reward=pl.when("truncated").then(worst).otherwise("reward"))
        rows = grouped(rows, spec, passing)
        kept, dropped = rows.filter(pl.col("reason").is_null()), rows.drop_nulls("reason")
        draft.counts["grouped"] = kept.height
        write_choice(draft, "groups", kept, "group", dropped)
        training = scan("tasks", inputs).filter(split="train").select("task_id").collect()
        unequal = training.join(kept.filter(~pl.col("is_uniform")), on="task_id", how="semi")
        draft.details["tasks_with_unequal_rewards"] = unequal.height

    settings = spec.identity() | {"scorer": scorer, "passing": passing}
    settings |= {"return": reward.identity()} if by_return else {}
    return Job("group", 1, settings, build, inputs)
