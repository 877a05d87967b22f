"""The evaluate stage: the reference and the trained model play the same held-out tasks.

Each model's attempts are an artifact of their own, so the reference's serve every later model.
"""

from collections.abc import Mapping
from functools import partial
from itertools import islice

import polars as pl

from driftline.derive.metrics import by_attempt, summarise
from driftline.hashing import digest
from driftline.models.policy import Policy
from driftline.recipe.sections import Recipe
from driftline.records import Task
from driftline.rollouts.collection import Rollouts, collect
from driftline.rollouts.dialogue import RolloutSpec
from driftline.samplers.auto import AutoSampler
from driftline.samplers.base import Sampler
from driftline.scorers.base import Verifier
from driftline.scorers.scoring import score_trajectories
from driftline.stages import Context
from driftline.store.artifacts import Artifact, Draft
from driftline.store.jobs import Job
from driftline.store.rows import read_tasks, read_trajectories

_TURN = pl.Schema(
    {
        "task_id": pl.String,
        "trajectory_id": pl.String,
        "turn": pl.Int32,
        "value": pl.Float64,
        "answer": pl.String,
        "tokens": pl.Int32,
        "cut_off": pl.Boolean,
        "is_call": pl.Boolean,
    }
)


def sampler(recipe: Recipe) -> Sampler:
    """One sampler for both models, so that it cannot be what sets them apart."""
    usual = recipe.sample.sampler
    return recipe.evaluate.sampler or (usual if usual.loads_weights else AutoSampler(kind="auto"))


def decodings(recipe: Recipe) -> dict[str, RolloutSpec]:
    """The ways in which each model is played, by the table that they fill."""
    settings = recipe.evaluate
    names = ("per_task", "temperature", "max_tokens", "environment")
    changes = {name: value for name in names if (value := getattr(settings, name)) is not None}
    table = "evaluations" if settings.split == "holdout" else "validation_evaluations"
    specs = {table: recipe.sample.rollout_spec(**changes)}
    if settings.greedy and specs[table].temperature > 0:
        greedy = changes | {"temperature": 0.0, "per_task": 1}
        specs[f"greedy_{table}"] = recipe.sample.rollout_spec(**greedy)
    return specs


def attempt_jobs(context: Context, *, is_last: bool) -> dict[str, Job]:
    """The sampling jobs that `job` needs, by "table/model". The policy is the starting one."""
    trained = context.policy.trained_in(context.inputs["train"])
    return {
        f"{table}/{model}": _attempts(context.recipe, context.inputs["tasks"], model, policy, spec)
        for table, spec in _played(context.recipe, is_last).items()
        for model, policy in (("reference", context.policy), ("trained", trained))
    }


def job(context: Context, *, is_last: bool) -> Job:
    """Its inputs are the tasks, one round's model and the attempts."""
    recipe = context.recipe
    spec = {
        "split": recipe.evaluate.split,
        "metric": recipe.scorers[recipe.metric].identity(),
        "tables": {
            table: {"temperature": spec.temperature, "max_turns": spec.environment.max_turns}
            for table, spec in _played(recipe, is_last).items()
        },
        "round": context.round,
        "is_last": is_last,
    }
    return Job("evaluate", 1, spec, partial(_build, context, is_last), context.inputs)


def _played(recipe: Recipe, is_last: bool) -> dict[str, RolloutSpec]:
    """Only the last round is also played greedily."""
    return dict(islice(decodings(recipe).items(), None if is_last else 1))


def _attempts(
    recipe: Recipe, tasks: Artifact, model: str, policy: Policy, spec: RolloutSpec
) -> Job:
    split, size = recipe.evaluate.split, recipe.sample.tasks_per_shard
    label = f"evaluate {model}{'' if spec.temperature else ', greedy'}"
    # Both models get the same seeds, which narrows the interval on their difference.
    rollouts = Rollouts(label, policy, sampler(recipe), spec, (recipe.seed, "evaluate"), size)
    return Job(
        stage="attempts",
        version=2,
        spec=rollouts.identity() | {"split": split, "tasks_per_shard": size},
        build=lambda draft: collect(rollouts, read_tasks(tasks, split), draft, watch=False),
        inputs={"tasks": tasks, **policy.inputs},
        family=digest(rollouts.identity()),
        holds_model=True,
    )


def _build(context: Context, is_last: bool, draft: Draft) -> None:
    recipe, inputs = context.recipe, context.inputs
    by_id = {task.task_id: task for task in read_tasks(inputs["tasks"], recipe.evaluate.split)}
    metric = recipe.scorers[recipe.metric]
    draft.counts["tasks"] = len(by_id)
    for place, (table, spec) in enumerate(_played(recipe, is_last).items()):
        evaluations = pl.concat(
            _outcomes(metric, by_id, inputs[f"{table}/{model}"]).with_columns(model=pl.lit(model))
            for model in ("reference", "trained")
        )
        if is_last:
            draft.write_shard(0, {table: evaluations.to_arrow()})
        if place == 0 and (context.round > 1 or not is_last):
            trained = evaluations.filter(model="trained").with_columns(round=context.round)
            draft.write_shard(0, {"round_evaluations": trained.to_arrow()})
        draft.details[table] = summarise(evaluations, spec.environment.max_turns)
        if unscored := evaluations["solved"].null_count():
            draft.warn(f"{table}: {unscored} attempt(s) could not be scored and count in no rate.")


def _outcomes(metric: Verifier, tasks: Mapping[str, Task], attempts: Artifact) -> pl.DataFrame:
    rows = []
    for shard in attempts.shards("trajectories"):
        trajectories = read_trajectories(shard)
        scores = score_trajectories(metric, tasks, trajectories)
        for trajectory, turn_scores in zip(trajectories, scores, strict=True):
            by_turn = {score["turn"]: score for score in turn_scores}
            for turn in trajectory.turns:
                facts = {
                    "task_id": trajectory.task_id,
                    "trajectory_id": trajectory.trajectory_id,
                    "turn": turn.turn,
                    "tokens": len(turn.token_ids),
                    "cut_off": turn.cut_off,
                    "is_call": turn.tool_status is not None,
                }
                rows.append(by_turn.get(turn.turn, {"value": 0.0}) | facts)  # a call has no score
    return by_attempt(pl.DataFrame(rows, schema=_TURN))
