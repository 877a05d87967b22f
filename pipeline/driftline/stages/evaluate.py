"""The evaluate stage: the reference and the trained model play the same held-out tasks.

Each model's attempts are an artifact of their own, so the reference's serve every later model.
"""

from collections.abc import Mapping
from functools import partial

import polars as pl

from driftline.derive.metrics import outcomes, summarise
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


def attempt_jobs(
    recipe: Recipe, policy: Policy, tasks: Artifact, train: Artifact
) -> dict[str, Job]:
    """The sampling jobs that `job` needs, by "table/model"."""
    models = {
        "reference": policy,
        "trained": policy.with_weights(train.path, train.manifest.digest),
    }
    split, size = recipe.evaluate.split, recipe.sample.tasks_per_shard
    jobs = {}
    for table, spec in decodings(recipe).items():
        for model, weights in models.items():
            label = f"evaluate {model}{'' if spec.temperature else ', greedy'}"
            # Both models get the same seeds, which narrows the interval on their difference.
            rollouts = Rollouts(
                label, weights, sampler(recipe), spec, (recipe.seed, "evaluate"), size
            )

            def build(draft: Draft, rollouts: Rollouts = rollouts) -> None:
                collect(rollouts, read_tasks(tasks, split), draft, watch=False)

            jobs[f"{table}/{model}"] = Job(
                stage="attempts",
                version=1,
                spec=rollouts.identity() | {"split": split, "tasks_per_shard": size},
                build=build,
                inputs={"tasks": tasks} | ({"train": train} if model == "trained" else {}),
                family=digest(rollouts.identity()),
                holds_model=True,
            )
    return jobs


def job(recipe: Recipe, tasks: Artifact, train: Artifact, attempts: Mapping[str, Artifact]) -> Job:
    metric = recipe.scorers[recipe.metric]
    settings = {
        table: {"temperature": spec.temperature, "max_turns": spec.environment.max_turns}
        for table, spec in decodings(recipe).items()
    }
    spec = {"split": recipe.evaluate.split, "metric": metric.identity(), "tables": settings}
    build = partial(_build, recipe, tasks, attempts)
    return Job("evaluate", 1, spec, build, {"tasks": tasks, "train": train, **attempts})


def _build(recipe: Recipe, tasks: Artifact, attempts: Mapping[str, Artifact], draft: Draft) -> None:
    by_id = {task.task_id: task for task in read_tasks(tasks, recipe.evaluate.split)}
    metric = recipe.scorers[recipe.metric]
    draft.counts["tasks"] = len(by_id)
    for table, spec in decodings(recipe).items():
        evaluations = pl.concat(
            _outcomes(metric, by_id, attempts[f"{table}/{model}"]).with_columns(model=pl.lit(model))
            for model in ("reference", "trained")
        )
        draft.write_shard(0, {table: evaluations.to_arrow()})
        draft.details[table] = summarise(evaluations, spec.environment.max_turns)
        if unscored := evaluations["solved"].null_count():
            draft.warn(f"{table}: {unscored} attempt(s) could not be scored and count in no rate.")


def _outcomes(metric: Verifier, tasks: Mapping[str, Task], attempts: Artifact) -> pl.DataFrame:
    rows = []
    for shard in attempts.shards("trajectories"):
        trajectories = read_trajectories(shard)
        scores = score_trajectories(metric, tasks, trajectories)
        for trajectory, turn_scores in zip(trajectories, scores, strict=True):
            for turn, score in zip(trajectory.turns, turn_scores[:-1], strict=True):
                sizes = {"tokens": len(turn.token_ids), "cut_off": turn.cut_off}
                rows.append(score | sizes | {"task_id": trajectory.task_id})
    return outcomes(pl.DataFrame(rows, schema=_TURN))
