"""The weigh stage: scores become returns and importance weights."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import polars as pl

from driftline.derive.outcomes import first_reason
from driftline.derive.reward import Reward, returns, worst_values
from driftline.derive.weights import BETA_RANGE, WeighSpec, beta_for, effective_share, with_weights
from driftline.stages.shared import released
from driftline.stages.shared.planning import Context, Planned, Round
from driftline.stages.shared.selection import write_choice
from driftline.store.artifacts import Artifact, Draft
from driftline.store.batches import in_batches
from driftline.store.jobs import Job
from driftline.store.rows import scan


def plan(this: Round) -> Planned:
    recipe = this.recipe
    inputs = {"sample": this.samples["sample"]} | this.scores(recipe.resolved_reward.passing)
    make = released.table_or(job, recipe, "weights", not recipe.has_its_own_weighing)
    return {"weigh": this.add(make, inputs, needed="weigh" in recipe.dataset.needs)}


def job(context: Context) -> Job:
    spec, reward, inputs = context.recipe.weigh, context.recipe.resolved_reward, context.inputs
    identity = spec.identity() | {"reward": reward.identity()}
    return Job("weigh", 2, identity, partial(_build, spec, reward, inputs), inputs)


def _build(spec: WeighSpec, reward: Reward, inputs: Mapping[str, Artifact], draft: Draft) -> None:
    worst = worst_values(scan("scores", inputs), reward)

    def totals(
        trajectories: pl.LazyFrame, turns: pl.LazyFrame, scores: pl.LazyFrame
    ) -> pl.LazyFrame:
        found = returns(scores, turns, reward, worst)
        return trajectories.select("trajectory_id", "task_id").join(found, on="trajectory_id")

    splits = scan("tasks", inputs).select("task_id", "split").collect()
    rows = in_batches(totals, inputs).join(splits, on="task_id").sort("trajectory_id")
    failed = pl.col("total_return").is_null()
    never_solved = ~(pl.col("solved") & ~failed).any().over("task_id")
    reason = first_reason(failed_score=failed, never_solved=never_solved & spec.drop_unsolved)
    rows = rows.with_columns(reason=reason)
    kept, dropped = rows.filter(pl.col("reason").is_null()), rows.drop_nulls("reason")

    is_train = pl.col("split") == "train"
    beta = _choose_beta(spec, kept.filter(is_train), draft)
    weighted = with_weights(kept, beta)
    draft.counts["weighted"] = weighted.height
    write_choice(draft, "weights", weighted, "weigh", dropped)
    figures = _describe(rows.filter(is_train & ~failed), weighted.filter(is_train))
    draft.details |= {"beta": beta} | figures


def _choose_beta(spec: WeighSpec, train: pl.DataFrame, draft: Draft) -> float:
    if spec.beta != "auto":
        return spec.beta
    beta = beta_for(train, spec.target_ess)
    if beta in BETA_RANGE:
        draft.warn(
            f"No beta gives an effective sample size of {spec.target_ess:.0%} (weigh.target_ess). "
            f"The nearest is {effective_share(with_weights(train, beta)):.0%}, at beta {beta:g}."
        )
    return beta


def _describe(scored: pl.DataFrame, weighted: pl.DataFrame) -> dict[str, Any]:
    """Figures on the training split, the last three of which decide whether it has any signal."""
    total_return = pl.col("total_return")
    solved = scored.group_by("task_id").agg(pl.col("solved").any())["solved"]
    spreads = weighted.group_by("task_id").agg(total_return.max() - total_return.min())
    share = effective_share(weighted)
    return {
        "effective_sample_size": share * weighted.height,
        "effective_share": share,
        "never_solved_share": (~solved).mean(),
        "scored": scored.height,
        "successes": scored["solved"].sum(),
        "tasks_with_unequal_returns": spreads.filter(total_return > 1e-12).height,
    }
