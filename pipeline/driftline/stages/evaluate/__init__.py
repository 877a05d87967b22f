"""The evaluate stage: the reference and the trained model play the same held-out tasks.

Each model's attempts are an artifact of their own, so the reference's serve every later model.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from driftline.core.errors import UnscoredError
from driftline.core.overlap import overlapped
from driftline.derive.gains import main_measure, main_table
from driftline.derive.metrics import (
    MODELS,
    by_attempt,
    by_budget,
    gains_by_cut_offs,
    revisions,
    summarise,
    tool_use,
)
from driftline.derive.significance import at_their_worst, by_task
from driftline.environments.calling import ToolEnvironment
from driftline.environments.partners.requirements import Requirements
from driftline.environments.search import Search
from driftline.models.policy import Policy
from driftline.recipe.sections import Recipe
from driftline.scorers.base import NO_ANSWER, Scorer, Scoring, Verdicts, Verifier
from driftline.scorers.cases import Case, CaseReader
from driftline.scorers.results import limiting_failures, storable, usage_counts
from driftline.stages.evaluate import attempts, benchmarks
from driftline.stages.evaluate.attempts import decodings, sampler
from driftline.stages.shared.final_calls import correction
from driftline.stages.shared.planning import Context, Planned, Round
from driftline.stages.shared.translation import readable
from driftline.stages.shared.verdicts import changed_text, count_changed, steers, versioned
from driftline.stages.tasks import evaluation_tasks
from driftline.store.artifacts import RELEASE, Artifact, Draft
from driftline.store.jobs import Job
from driftline.store.lineage import linked_in
from driftline.store.rows import read_tasks, scan

_TURN = {
    "model": pl.String,
    "task_id": pl.String,
    "trajectory_id": pl.String,
    "turn": pl.Int32,
    "value": pl.Float64,
    "passes": pl.Boolean,
    "answer": pl.String,
    "tokens": pl.Int32,
    "cut_off": pl.Boolean,
    "is_call": pl.Boolean,
}


def plan(this: Round) -> Planned:
    if not this.recipe.evaluates:
        return {}
    this = replace(this, derived_tasks={})
    inputs = {} if this.recipe.evaluate.model else dict(this["train"])
    if own := evaluation_tasks(this.recipe, this.store):
        inputs["tasks"] = this.prepare("tasks", own)
    if context := this.context(inputs, this.start):
        for name, playing in attempts.jobs(context).items():
            inputs[name] = readable(this, name, this.prepare(name, playing), this.start)
        inputs |= {name: this.prepare(name, one) for name, one in benchmarks.jobs(context).items()}
    return {"evaluate": this.add(job, inputs, policy=this.start)}


def job(context: Context) -> Job:
    """The job's inputs are the tasks, one round's model and the attempts."""
    recipe, is_last = context.recipe, context.is_last
    spec: dict[str, Any] = {
        "split": recipe.evaluate.split,
        "metric": recipe.metric.contents(context.store.lookups),
        "passing": recipe.metric.passing,
        "is_graded": recipe.metric.is_graded,
        "tables": {
            table: {"temperature": spec.temperature, "max_turns": spec.environment.max_turns}
            for table, spec in attempts.played(context).items()
        },
        "round": context.round,
        "is_last": is_last,
    }
    if is_last and recipe.evaluate.budgets:
        spec["budgets"] = recipe.evaluate.budgets
    if rival := attempts.rival(context):
        spec["against"] = _named(rival)
    if given := attempts.given_model(context):
        spec["model"] = _named(given)
    spec |= correction(context, context.inputs.values())
    build = partial(_build, context)
    usual = Job("evaluate", 2, spec, build, context.inputs, holds_model=recipe.metric.holds_model)
    return versioned(usual, recipe.metric)


def _named(policy: Policy) -> dict[str, str]:
    holder = policy.inputs.get("policy")
    if holder and holder.manifest.stage == RELEASE:
        return policy.contents | {"release": holder.manifest.key}
    return policy.contents


def main_rows(evaluation: Artifact) -> pl.DataFrame:
    """Both models' attempts at the evaluation's own temperature."""
    return scan(main_table(evaluation.manifest), {"": evaluation}).collect()


def judged_values(evaluation: Artifact) -> tuple[pl.DataFrame, dict[str, np.ndarray]]:
    """The `main_rows` with their nulls at their worst, and each model's main measure by task."""
    rows = at_their_worst(main_rows(evaluation), evaluation.manifest.spec["passing"])
    column = main_measure(evaluation.manifest).column
    return rows, {model: by_task(rows, model, column) for model in MODELS}


def with_all_figures(artifact: Artifact, recipe: Recipe) -> Artifact:
    """Adds, in memory, the figures that an evaluation stored by an earlier version lacks.

    They are computed from its rows and attempts. Any other artifact is returned as it is.
    """
    manifest, store = artifact.manifest, artifact.path.parents[1]
    if manifest.stage != "evaluate" or not manifest.spec["is_last"]:
        return artifact
    if all("gain_parts" in figures for figures in manifest.details.values()):
        return artifact
    details = deepcopy(manifest.details)
    links = {role: link for role, link in manifest.inputs.items() if link["stage"] == "attempts"}
    inputs = {role: found for role, link in links.items() if (found := linked_in(store, link))}
    for one in (artifact, *inputs.values()):
        one.require_intact(quick=True)
    for table, figures in details.items():
        figures |= gains_by_cut_offs(scan(table, {"": artifact}).collect())
        _add_tool_use(figures, recipe, table, inputs)
    return replace(artifact, manifest=manifest.model_copy(update={"details": details}).signed())


def _add_tool_use(
    figures: dict[str, Any], recipe: Recipe, table: str, inputs: Mapping[str, Artifact]
) -> None:
    """Adds figures on tool use if there are tools, which a plug-in may have without declaring."""
    environment, status = decodings(recipe)[table].environment, pl.col("tool_status")
    if isinstance(environment, Search):  # whose one error is a reply that does not search at all
        status = status.replace("error", None)
    use = {
        model: tool_use(scan("turns", {"": played}).with_columns(status))
        for model in MODELS
        if (played := inputs.get(f"{table}/{model}"))
    }
    has_tools = isinstance(environment, ToolEnvironment | Search) or environment.tools()
    if has_tools or any(own["tool_use"] for own in use.values()):
        for model, own in use.items():
            figures[model] |= own


def _build(context: Context, draft: Draft) -> None:
    recipe, is_last, usage = context.recipe, context.is_last, Counter[str]()
    tasks = read_tasks(context.inputs["tasks"], recipe.evaluate.split)
    draft.counts["tasks"] = len(tasks)
    with recipe.metric.opened(context.store, usage) as scoring:
        scored = {
            table: by_attempt(
                _as_played_today(context, table, _turns(context, table, scoring), draft)
            )
            for table in attempts.played(context)
        }
        budgeted = [
            by_attempt(turns.filter(pl.col("turn") <= budget)).with_columns(
                budget=budget, feedback=run.has_feedback
            )
            for run in attempts.budgeted(context)
            for turns in [_turns(context, run.name, scoring)]
            for budget in run.budgets
        ]
    draft.counts |= usage_counts(usage)
    _warn_if_one_model_played(context, draft)
    if recipe.evaluate.tasks and is_last:
        draft.write_shard(0, {"evaluation_tasks": list(map(vars, tasks))})
    for place, (table, spec) in enumerate(attempts.played(context).items()):
        evaluations = scored[table]
        if is_last:
            draft.write_shard(0, {table: evaluations.to_arrow()})
        if place == 0 and (context.round > 1 or not is_last):
            trained = evaluations.filter(model="trained").with_columns(round=context.round)
            draft.write_shard(0, {"round_evaluations": trained.to_arrow()})
        draft.details[table] = summarise(evaluations, spec.environment.max_turns)
        draft.details[table] |= gains_by_cut_offs(evaluations)
        _add_tool_use(draft.details[table], recipe, table, context.inputs)
        for model in MODELS if isinstance(spec.environment, Requirements) else ():
            if (played := context.inputs[f"{table}/{model}"]).shards("steps"):
                steps = scan("steps", {"": played})
                draft.details[table][model] |= revisions(steps, played.manifest.counts)
        if unscored := evaluations["solved"].null_count():
            draft.warn(f"{table}: {unscored} attempt(s) could not be scored and count in no rate.")
    main = next(iter(draft.details.values()))
    if measured := benchmarks.compare(context, draft):
        main["benchmarks"] = measured
    if budgeted:
        rows = pl.concat(budgeted)
        draft.write_shard(0, {"budget_evaluations": rows.to_arrow()})
        for model in MODELS:
            main[model]["budgets"] = by_budget(rows.filter(model=model))


def _as_played_today(
    context: Context, table: str, turns: pl.DataFrame, draft: Draft
) -> pl.DataFrame:
    """Ends stored attempts at their first right answer, as the corrected verifier would have."""
    recipe = context.recipe
    if not steers(decodings(recipe)[table].environment, recipe.metric, context.store.lookups):
        return turns
    played = {
        model: scan("trajectories", {"": context.inputs[f"{table}/{model}"]}) for model in MODELS
    }
    changed = sum(count_changed(turns.lazy().filter(model=m), played[m]) for m in MODELS)
    if changed:
        total = turns.n_unique(["model", "trajectory_id"])
        draft.warn(f"{table}: {changed_text(changed, total)} Each counts up to its first success.")
    first = pl.col("turn").filter("passes").min().over("model", "trajectory_id")
    return turns.filter(first.is_null() | (pl.col("turn") <= first))


def _warn_if_one_model_played(context: Context, draft: Draft) -> None:
    """A user's sampler may ask a teacher, whatever model it is given, and report its success."""
    table, own = next(iter(attempts.played(context))), sampler(context.recipe)
    first, second = (context.inputs[f"{table}/{model}"].manifest.digest for model in MODELS)
    if own.is_users_own and first == second:
        draft.warn(
            "Both models gave the very same replies, so the sampler may not play the model that it "
            "is given, and these figures may not be the student's. Set evaluate.sampler=auto, and "
            "for a teacher use the sampler `chat`."
        )


def _turns(context: Context, table: str, scoring: Scoring) -> pl.DataFrame:
    """Both models' attempts are scored together, so a pairwise judge plays them off."""
    recipe, reader = context.recipe, CaseReader(context.inputs["tasks"])
    shards = (context.inputs[f"{table}/{model}"].shards("trajectories") for model in MODELS)
    at_once = recipe.metric.batches_at_once(len(MODELS) * recipe.sample.tasks_per_shard)
    limit = recipe.score.max_failure_rate
    with limiting_failures(scoring, "of evaluate.metric", limit, UnscoredError) as score:

        def rows_of(pair: tuple[Path, ...]) -> list[dict[str, Any]]:
            named = zip(MODELS, pair, strict=True)
            cases = [(model, case) for model, shard in named for case in reader.sampled(shard)]
            verdicts = score([case for _, case in cases])
            return [
                row | {"model": model}
                for (model, case), own in zip(cases, verdicts, strict=True)
                for row in _turn_rows(recipe.metric, case, own)
            ]

        rows = list(chain(*overlapped(at_once, rows_of, zip(*shards, strict=True))))
    return pl.DataFrame(rows, schema=_TURN).sort("model", maintain_order=True)  # reference first


def _turn_rows(metric: Scorer, case: Case, verdicts: Verdicts) -> Iterator[dict[str, Any]]:
    """The last turn gets the trajectory's verdict. Earlier turns get only a verifier's."""
    is_verifier, turns = isinstance(metric, Verifier), case.trajectory.turns
    for turn in turns:
        earlier = verdicts.get(turn.turn, NO_ANSWER) if is_verifier else NO_ANSWER
        verdict = verdicts[None] if turn is turns[-1] else earlier
        yield {
            "task_id": case.task.task_id,
            "trajectory_id": case.trajectory.trajectory_id,
            "turn": turn.turn,
            "value": verdict.value,
            "passes": None if verdict.value is None else metric.passes(verdict),
            "answer": storable(verdict.answer) if is_verifier else None,
            "tokens": len(turn.token_ids),
            "cut_off": turn.cut_off,
            "is_call": turn.tool_status is not None,
        }
