"""The pair stage: scores become preference pairs, and KTO's labels."""

from typing import Any

import polars as pl

from driftline.core.errors import BadInputError
from driftline.derive.labels import (
    given_labels,
    labels_from_credit,
    labels_from_pairs,
    labels_from_threshold,
    with_partners,
)
from driftline.derive.objectives import objective_pairs, pareto_pairs
from driftline.derive.pairs import PairSpec, given_pairs, make_pairs
from driftline.derive.turn_pairs import branch_pairs, half_pairs, sibling_pairs
from driftline.methods.datasets.base import Inputs
from driftline.recipe.sections import Recipe
from driftline.stages.shared import released
from driftline.stages.shared.planning import Context, Planned, Round
from driftline.stages.shared.selection import rewarded, write_choice
from driftline.store.artifacts import Draft
from driftline.store.jobs import Job
from driftline.store.rows import has_table, scan

_FIXES = {
    "failed_score": "The `detail` column of `scores` says why they failed.",
    "too_long": "Raise pair.max_length.",
    "unfinished": "Raise sample.max_tokens or the other caps, or set pair.capped_losers=true.",
    "ends_on_tool_error": "Read the tool's output with `driftline show`.",
    "duplicate": "Raise sample.temperature or sample.per_task.",
    "no_winner": "Check the gold answers and pair.threshold, or set pair.rule=best_worst.",
    "no_loser": "Choose harder tasks, or raise sample.per_task.",
    "alone": "Raise sample.per_task, or in logs, give the attempts at one task the same task_id.",
    "no_expert": "Give these tasks a tasks.demonstration that fits the model's context.",
    "no_rollout": "Raise sample.per_task or sample.max_tokens.",
    "tie": "Rank by a finer score, or choose harder tasks.",
    "below_margin": "Lower pair.margin.",
    "length_gap": "Raise pair.max_length_gap.",
    "no_agreed_winner": "The judge tied or contradicted itself. Check it with `driftline agree`.",
    "no_dominance": "No reply is as good as another under all of pair.objectives. Sample more.",
    "not_given": "The logs give these no pair or label. Choose another pair.rule or pair.labels.",
    "same_reply": "Raise sample.temperature.",
    "other_side_left_out": "See the other reasons.",
    "not_drawn": "Raise sample.per_task, or choose a sample.branching that makes branches.",
    "no_advantage": "Choose harder tasks, or raise sample.per_task.",
    "on_both_sides": "Lower pair.per_task, or set pair.labels=threshold.",
}


def plan(this: Round) -> Planned:
    recipe, spec, needs = this.recipe, this.recipe.pair, this.recipe.dataset.needs
    rewarding = recipe.resolved_reward.passing if spec.rank_by == "return" else ()
    scorers = {recipe.pair_scorer, *rewarding, *(spec.objectives if spec.reads_objectives else ())}
    ranked = this.samples | this.scores(scorers, this.samples)
    made: Planned = {}
    if "pair" in needs or "labels" not in needs:
        by_turn = {"sample": this.samples["sample"]} | this["credit"]
        inputs = {} if spec.rule == "given" else by_turn if spec.reads_advantages else ranked
        make = released.table_or(job, recipe, "pairs", spec.rule == "given")
        made["pair"] = this.add(make, inputs, needed="pair" in needs)
    if "labels" in needs:
        sources = {"pairs": dict(made), "given": {}, "credit": this["credit"]}
        inputs = sources.get(spec.labels, ranked)
        make = released.table_or(label_job, recipe, "labels", spec.labels == "given")
        made["labels"] = this.add(make, inputs, "labels")
    return made


def job(context: Context) -> Job:
    """The job's inputs are the tasks, and each sample with its scores or its advantages."""
    recipe, inputs = context.recipe, context.inputs
    keeps_ties = recipe.dataset.keeps_ties and recipe.pair.rule == "branches"

    def build(draft: Draft) -> None:
        if recipe.pair.rule == "given":
            rows = _given(inputs)
            pairs, dropped = given_pairs(rows)
        elif recipe.pair.reads_advantages:
            advantages = scan("advantages", inputs).collect()
            rows = advantages.select("trajectory_id", "task_id").unique()
            pair_turns = half_pairs if recipe.pair.rule == "halves" else sibling_pairs
            pairs, dropped = pair_turns(advantages, _replies(inputs), recipe.pair)
        elif recipe.pair.reads_objectives:
            with_length, names = bool(recipe.pair.max_length), recipe.pair.objectives
            each = {name: rewarded(inputs, name, None, with_length=with_length) for name in names}
            pair_by = pareto_pairs if recipe.pair.rule == "pareto" else objective_pairs
            rows, (pairs, dropped) = each[names[0]], pair_by(each, recipe.pair)
        elif recipe.pair.rule == "branches":
            rows, branches = _ranked(recipe, inputs), scan("branches", inputs).collect()
            tables = rows, branches, _replies(inputs)
            pairs, dropped = branch_pairs(*tables, recipe.pair, keeps_ties=keeps_ties)
        else:
            rows = _ranked(recipe, inputs)
            pairs, dropped = make_pairs(rows, recipe.pair, _comparisons(recipe, inputs))
        training = _with_tasks(pairs, inputs).filter(pl.col("split") == "train")
        if training.is_empty():
            raise _nothing_left("pair", _with_tasks(dropped.join(rows, on="trajectory_id"), inputs))
        draft.counts |= {"pairs": pairs.height, "paired": rows.height - dropped.height}
        draft.details["tasks_with_pairs"] = training["task_id"].n_unique()
        if recipe.pair.rule == "expert":
            _report_experts(pairs, rows, draft)
        if recipe.pair.rule == "by_objective":
            _count_by_objective(training, recipe.pair, draft)
        write_choice(draft, "pairs", pairs, "pair", dropped)

    used = PairSpec.model_fields.keys() - {"labels"}
    spec = {"rule": "given"} if recipe.pair.rule == "given" else _spec(recipe, *used)
    return Job("pair", 2, spec | ({"ties": "kept"} if keeps_ties else {}), build, inputs)


def label_job(context: Context) -> Job:
    """The job's inputs are the tasks and the pairs, or if labels need no pairs, those of `job`."""
    recipe, inputs = context.recipe, context.inputs

    def build(draft: Draft) -> None:
        if recipe.pair.labels == "pairs":
            rows = labels_from_pairs(scan("pairs", inputs).collect())
        elif recipe.pair.labels == "credit":
            rows = labels_from_credit(scan("advantages", inputs).collect(), recipe.pair)
        elif recipe.pair.labels == "given":
            rows = given_labels(_given(inputs))
        else:
            rows = labels_from_threshold(_ranked(recipe, inputs), recipe.pair)
        rows = _with_tasks(rows, inputs)
        labels = with_partners(rows.filter(pl.col("reason").is_null()))
        training = labels.filter(pl.col("split") == "train")
        if training.is_empty():
            raise _nothing_left("label", rows)
        if training["partner_id"].null_count():
            raise BadInputError(
                "M-KTO estimates its baseline by giving each prompt the replies to another, and "
                "only one training prompt has labels. Add tasks, or set pair.labels=threshold."
            )
        desirable = int(labels["desirable"].sum())
        sides = {"desirable": desirable, "undesirable": labels.height - desirable}
        if "turn" in labels.columns and not labels["turn"].null_count():
            sides = {f"{side}_turns": count for side, count in sides.items()}
            sides["labelled"] = labels["trajectory_id"].n_unique()
        draft.counts |= sides
        _report_balance(training, draft)
        unlabelled = rows.join(labels, on="trajectory_id", how="anti", maintain_order="left")
        dropped = unlabelled.unique("trajectory_id", keep="last", maintain_order=True)
        write_choice(draft, "labels", labels, "label", dropped)

    used = ("threshold", "max_length", "capped_losers")
    spec = _spec(recipe, *used) if recipe.pair.labels == "threshold" else {}
    if recipe.pair.labels == "credit":
        spec = recipe.pair.model_dump(include={"margin", "capped_losers"})
    return Job("pair", 2, spec | {"labels": recipe.pair.labels}, build, inputs)


def _spec(recipe: Recipe, *names: str) -> dict[str, Any]:
    spec = {name: value for name, value in recipe.pair.identity().items() if name in names}
    if recipe.pair.rank_by == "return":
        spec["return"] = recipe.resolved_reward.identity()
    return spec | {"scorer": recipe.pair_scorer}


def _given(inputs: Inputs) -> pl.DataFrame:
    return scan("logs", inputs).select("trajectory_id", "task_id", "label", "rejected_id").collect()


def _ranked(recipe: Recipe, inputs: Inputs) -> pl.DataFrame:
    reward = recipe.resolved_reward if recipe.pair.rank_by == "return" else None
    return rewarded(inputs, recipe.pair_scorer, reward, with_length=bool(recipe.pair.max_length))


def _replies(inputs: Inputs) -> pl.DataFrame:
    reply = pl.struct("text", pl.col("token_ids").hash()).hash()
    turns = scan("turns", inputs).select("trajectory_id", "turn", reply=reply, draw="seed")
    return turns.collect(engine="streaming")


def _comparisons(recipe: Recipe, inputs: Inputs) -> pl.DataFrame | None:
    if recipe.pair.rule != "judge":
        return None
    return scan("comparisons", inputs).filter(pl.col("scorer") == recipe.pair_scorer).collect()


def _with_tasks(rows: pl.DataFrame, inputs: Inputs) -> pl.DataFrame:
    """Adds each row's `split`, and a hash of its task's prompt as `prompt`.

    Where a split has one prompt, its tasks differ in hidden state, and their ids stand in.
    """
    prompt = pl.col("prompt").hash()
    if not has_table("logs", inputs):
        is_telling = prompt.n_unique().over("split") > 1
        prompt = pl.when(is_telling).then(prompt).otherwise(pl.col("task_id").hash())
    tasks = scan("tasks", inputs).select("task_id", "split", prompt=prompt)
    return rows.join(tasks.collect(engine="streaming"), on="task_id", maintain_order="left")


def _nothing_left(thing: str, dropped: pl.DataFrame) -> BadInputError:
    reasons = dropped.filter(pl.col("split") == "train")["reason"].value_counts()
    lines = [
        f"\n  {count} {reason.replace('_', ' ')}. {_FIXES[reason]}"
        for reason, count in reasons.sort("count", "reason", descending=True).iter_rows()
    ]
    lines = lines or ["\n  The credit stage left out all of them. The `dropped` table says why."]
    return BadInputError(
        f"The training tasks give no {thing}. Their trajectories, by reason:{''.join(lines)}"
    )


def _count_by_objective(training: pl.DataFrame, spec: PairSpec, draft: Draft) -> None:
    counts = dict(training["objective"].value_counts().rows())
    for name in (name for name in spec.objectives if name not in counts):
        raise BadInputError(
            f"The objective {name} gives no training pair, since it ranks no task's trajectories "
            "apart. Sample more, or leave it out of pair.objectives."
        )
    draft.details["pairs_by_objective"] = {name: counts[name] for name in spec.objectives}


def _report_experts(pairs: pl.DataFrame, rows: pl.DataFrame, draft: Draft) -> None:
    experts = rows.filter("is_expert")
    beaten = pairs.join(experts, left_on="rejected_id", right_on="trajectory_id").height
    draft.counts["pairs_against_the_expert"] = beaten
    if beaten > pairs.height / 10:
        draft.warn(
            f"The expert is the rejected side of {beaten} of the {pairs.height} pairs. Check in "
            "`scores` that the scorer can read the answers in tasks.demonstration."
        )


def _report_balance(training: pl.DataFrame, draft: Draft) -> None:
    desirable = int(training["desirable"].sum())
    undesirable = training.height - desirable
    draft.details["desirable_share"] = desirable / training.height
    if not desirable or not undesirable:
        kind = "desirable" if desirable else "undesirable"
        draft.warn(f"Every training label is {kind}. Check tasks.answer and pair.threshold.")
    elif not 1 / 2 <= desirable / undesirable <= 2:
        draft.warn(
            f"The training labels are {desirable} desirable to {undesirable} undesirable. They "
            f"weigh the same at train.desirable_weight={undesirable / desirable:.2g}."
        )
