"""The evaluate stage: the reference and the trained model play the same held-out tasks.

Each model's attempts are an artifact of their own, so the reference's serve every later model.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import polars as pl

from driftline.core.overlap import overlapped
from driftline.derive.metrics import (
    by_attempt,
    by_budget,
    gains_by_cut_offs,
    revisions,
    summarise,
    tool_use,
)
from driftline.environments.calling import ToolEnvironment
from driftline.environments.partners.requirements import Requirements
from driftline.environments.search import Search
from driftline.models.policy import Policy, PolicySpec
from driftline.models.samplers import Sampler
from driftline.models.samplers.auto import AutoSampler
from driftline.recipe.sections import Recipe
from driftline.rollouts.budgets import BudgetRun, budget_runs
from driftline.rollouts.collection import collect
from driftline.rollouts.dialogue import RolloutSpec
from driftline.rollouts.shards import Rollouts
from driftline.scorers.base import NO_ANSWER, Scorer, Scoring, Verdicts, Verifier
from driftline.scorers.cases import Case, CaseReader
from driftline.scorers.results import judge_counts, limiting_failures, storable
from driftline.stages.shared.final_calls import correction
from driftline.stages.shared.planning import Context, Planned, Round
from driftline.stages.shared.translation import readable
from driftline.stages.tasks import evaluation_tasks
from driftline.store.artifacts import Artifact, Draft
from driftline.store.jobs import Job
from driftline.store.lineage import linked_in
from driftline.store.rows import read_tasks, scan

_MODELS = ("reference", "trained")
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
    this, inputs = replace(this, derived_tasks={}), dict(this["train"])
    if own := evaluation_tasks(this.recipe, this.store):
        inputs["tasks"] = this.prepare("tasks", own)
    if context := this.context(inputs, this.start):
        for name, attempts in _attempt_jobs(context).items():
            inputs[name] = readable(this, name, this.prepare(name, attempts), this.start)
    return {"evaluate": this.add(job, inputs, policy=this.start)}


def sampler(recipe: Recipe) -> Sampler:
    """One sampler for both models, so that a difference between them is not the sampler's."""
    usual = recipe.sample.sampler
    return recipe.evaluate.sampler or (usual if usual.loads_weights else AutoSampler(kind="auto"))


def decodings(recipe: Recipe) -> dict[str, RolloutSpec]:
    """The sampling settings that each model is evaluated with, by the table that they fill."""
    settings = recipe.evaluate
    names = ("per_task", "temperature", "max_tokens", "environment")
    changes = {name: value for name in names if (value := getattr(settings, name)) is not None}
    table = "evaluations" if settings.split == "holdout" else "validation_evaluations"
    specs = {table: recipe.sample.rollout_spec(**changes)}
    if settings.greedy and specs[table].temperature > 0:
        greedy = changes | {"temperature": 0.0, "per_task": 1}
        specs[f"greedy_{table}"] = recipe.sample.rollout_spec(**greedy)
    return specs


def _attempt_jobs(context: Context) -> dict[str, Job]:
    """The sampling jobs that `job` needs, by "table/model". The policy is the starting one."""
    reference = _rival(context) or context.policy
    trained = context.policy.trained_in(context.inputs["train"])
    runs = {run.name: run.spec for run in _budget_runs(context)}
    return {
        f"{table}/{model}": _attempts(context, model, policy, spec)
        for table, spec in (_played(context) | runs).items()
        for model, policy in (("reference", reference), ("trained", trained))
    }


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
            for table, spec in _played(context).items()
        },
        "round": context.round,
        "is_last": is_last,
    }
    if is_last and recipe.evaluate.budgets:
        spec["budgets"] = recipe.evaluate.budgets
    if rival := _rival(context):
        release = rival.inputs.get("policy")
        spec["against"] = rival.contents | ({"release": release.manifest.key} if release else {})
    spec |= correction(context, context.inputs.values())
    build = partial(_build, context)
    return Job("evaluate", 2, spec, build, context.inputs, holds_model=recipe.metric.holds_model)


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
        model: tool_use(scan("turns", {"": attempts}).with_columns(status))
        for model in _MODELS
        if (attempts := inputs.get(f"{table}/{model}"))
    }
    has_tools = isinstance(environment, ToolEnvironment | Search) or environment.tools()
    if has_tools or any(own["tool_use"] for own in use.values()):
        for model, own in use.items():
            figures[model] |= own


def _rival(context: Context) -> Policy | None:
    """The model in `evaluate.against`. It shares only the policy's settings for loading."""
    if not (model := context.recipe.evaluate.against):
        return None
    shared = context.policy.spec.model_dump(include={"dtype", "trust_remote_code"})
    spec = PolicySpec(**shared).model_copy(update={"model": model})
    return Policy.pin(spec, context.store.lookups, "evaluate.against")


def _played(context: Context) -> dict[str, RolloutSpec]:
    """The `decodings` of this round. Only the last round is also evaluated greedily."""
    return dict(islice(decodings(context.recipe).items(), None if context.is_last else 1))


def _budget_runs(context: Context) -> list[BudgetRun]:
    recipe, is_last = context.recipe, context.is_last
    spec, metric = next(iter(decodings(recipe).values())), recipe.metric
    can_cut = isinstance(metric, Verifier) and metric.scores_turns
    return list(budget_runs(spec, recipe.evaluate.budgets if is_last else (), can_cut=can_cut))


def _attempts(context: Context, model: str, policy: Policy, spec: RolloutSpec) -> Job:
    recipe, tasks, lookups = context.recipe, context.inputs["tasks"], context.store.lookups
    split, size = recipe.evaluate.split, recipe.sample.tasks_per_shard
    label = f"evaluate {model}{'' if spec.temperature else ', greedy'}"
    # Both models get the same seeds, which narrows the interval on their difference.
    stream, shared = (recipe.seed, "evaluate"), sampler(recipe)
    replicas = recipe.replicas.of("sample", shared.gpus_per_replica)
    rollouts = Rollouts(label, policy, shared, spec, stream, size, lookups, replicas=replicas)
    rollouts = replace(rollouts, max_failure_rate=recipe.score.max_failure_rate)
    return Job(
        stage="attempts",
        version=2,
        spec=rollouts.identity() | {"split": split, "tasks_per_shard": size},
        build=lambda draft: collect(rollouts, read_tasks(tasks, split), draft, watch=False),
        inputs={"tasks": tasks, **policy.inputs},
        family=rollouts.identity(),
        holds_model=True,
        service=rollouts.service,
    )


def _build(context: Context, draft: Draft) -> None:
    recipe, is_last, usage = context.recipe, context.is_last, Counter[str]()
    tasks = read_tasks(context.inputs["tasks"], recipe.evaluate.split)
    draft.counts["tasks"] = len(tasks)
    with recipe.metric.opened(context.store, usage) as scoring:
        scored = {table: by_attempt(_turns(context, table, scoring)) for table in _played(context)}
        budgeted = [
            by_attempt(turns.filter(pl.col("turn") <= budget)).with_columns(
                budget=budget, feedback=run.has_feedback
            )
            for run in _budget_runs(context)
            for turns in [_turns(context, run.name, scoring)]
            for budget in run.budgets
        ]
    draft.counts |= judge_counts(usage)
    _warn_if_one_model_played(context, draft)
    if recipe.evaluate.tasks and is_last:
        draft.write_shard(0, {"evaluation_tasks": list(map(vars, tasks))})
    for place, (table, spec) in enumerate(_played(context).items()):
        evaluations = scored[table]
        if is_last:
            draft.write_shard(0, {table: evaluations.to_arrow()})
        if place == 0 and (context.round > 1 or not is_last):
            trained = evaluations.filter(model="trained").with_columns(round=context.round)
            draft.write_shard(0, {"round_evaluations": trained.to_arrow()})
        draft.details[table] = summarise(evaluations, spec.environment.max_turns)
        draft.details[table] |= gains_by_cut_offs(evaluations)
        _add_tool_use(draft.details[table], recipe, table, context.inputs)
        for model in _MODELS if isinstance(spec.environment, Requirements) else ():
            if (attempts := context.inputs[f"{table}/{model}"]).shards("steps"):
                steps = scan("steps", {"": attempts})
                draft.details[table][model] |= revisions(steps, attempts.manifest.counts)
        if unscored := evaluations["solved"].null_count():
            draft.warn(f"{table}: {unscored} attempt(s) could not be scored and count in no rate.")
    if budgeted:
        rows, main = pl.concat(budgeted), next(iter(draft.details.values()))
        draft.write_shard(0, {"budget_evaluations": rows.to_arrow()})
        for model in _MODELS:
            main[model]["budgets"] = by_budget(rows.filter(model=model))


def _warn_if_one_model_played(context: Context, draft: Draft) -> None:
    """A user's sampler may ask a teacher, whatever model it is given, and report its success."""
    table, own = next(iter(_played(context))), sampler(context.recipe)
    first, second = (context.inputs[f"{table}/{model}"].manifest.digest for model in _MODELS)
    if own.is_users_own and first == second:
        draft.warn(
            "Both models gave the very same replies, so the sampler may not play the model that it "
            "is given, and these figures may not be the student's. Set evaluate.sampler=auto, and "
            "for a teacher use the sampler `chat`."
        )


def _turns(context: Context, table: str, scoring: Scoring) -> pl.DataFrame:
    """Both models' attempts are scored together, so a pairwise judge plays them off."""
    recipe, reader = context.recipe, CaseReader(context.inputs["tasks"])
    shards = (context.inputs[f"{table}/{model}"].shards("trajectories") for model in _MODELS)
    at_once = recipe.metric.batches_at_once(len(_MODELS) * recipe.sample.tasks_per_shard)
    with limiting_failures(scoring, "of evaluate.metric", recipe.score.max_failure_rate) as score:

        def rows_of(pair: tuple[Path, ...]) -> list[dict[str, Any]]:
            named = zip(_MODELS, pair, strict=True)
            attempts = [(model, case) for model, shard in named for case in reader.sampled(shard)]
            verdicts = score([case for _, case in attempts])
            return [
                row | {"model": model}
                for (model, case), own in zip(attempts, verdicts, strict=True)
                for row in _turn_rows(recipe.metric, case, own)
            ]

        rows = list(chain(*overlapped(at_once, rows_of, zip(*shards, strict=True))))
    return pl.DataFrame(rows, schema=_TURN).sort("model", maintain_order=True)  # reference first


def _by_attempt(turns: pl.DataFrame) -> pl.DataFrame:
    return pl.concat(
        by_attempt(turns.filter(model=m)).with_columns(model=pl.lit(m)) for m in _MODELS
    )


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
