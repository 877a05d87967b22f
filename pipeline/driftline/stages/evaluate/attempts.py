"""The two models of an evaluation, and the jobs in which each plays the tasks."""

from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from driftline.core.errors import DriftlineError
from driftline.models.policy import Policy, PolicySpec
from driftline.models.samplers import Sampler
from driftline.models.samplers.auto import AutoSampler
from driftline.recipe.sections import Recipe
from driftline.rollouts.budgets import BudgetRun, budget_runs
from driftline.rollouts.collection import collect
from driftline.rollouts.dialogue import RolloutSpec
from driftline.rollouts.shards import Rollouts
from driftline.scorers.base import verifies_turns
from driftline.stages.shared.planning import Context, rollouts_job
from driftline.store.artifacts import Artifact, Draft
from driftline.store.jobs import Job
from driftline.store.rows import read_tasks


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


def policies(context: Context) -> dict[str, Policy]:
    """The `MODELS`. The context's own policy is the starting one."""
    trained = given_model(context) or context.policy.trained_in(context.inputs["train"])
    return {"reference": rival(context) or context.policy, "trained": trained}


def rival(context: Context) -> Policy | None:
    """The model in `evaluate.against`. It shares only the policy's settings for loading."""
    if not (model := context.recipe.evaluate.against):
        return None
    shared = context.policy.spec.model_dump(include={"dtype", "trust_remote_code"})
    spec = PolicySpec(**shared).model_copy(update={"model": model})
    return Policy.pin(spec, context.store.lookups, "evaluate.against")


def given_model(context: Context) -> Policy | None:
    """The model in `evaluate.model`. It has the policy's settings, but its own chat template."""
    start, model = context.policy, context.recipe.evaluate.model
    if model is None or model == start.spec.model:
        return start if model else None
    with suppress(DriftlineError):  # another tool's manifest.json
        found = Artifact.open(Path(model)) if Path(model).is_absolute() else None
        if found and found.manifest.stage == "train":  # so that its run's attempts serve
            return start.trained_in(found)
    shared = start.spec.model_fields_set - {"model", "revision", "adapter", "chat_template"}
    spec = PolicySpec(**start.spec.model_dump(include=shared)).model_copy(update={"model": model})
    return Policy.pin(spec, context.store.lookups, "evaluate.model")


def jobs(context: Context) -> dict[str, Job]:
    """The sampling jobs of both models, by "table/model"."""
    runs, both = {run.name: run.spec for run in budgeted(context)}, policies(context)
    return {
        f"{table}/{model}": _job(context, model, policy, spec)
        for table, spec in (played(context) | runs).items()
        for model, policy in both.items()
    }


def played(context: Context) -> dict[str, RolloutSpec]:
    """The `decodings` of this round. Only the last round is also evaluated greedily."""
    return dict(islice(decodings(context.recipe).items(), None if context.is_last else 1))


def budgeted(context: Context) -> list[BudgetRun]:
    recipe, is_last = context.recipe, context.is_last
    spec, metric = next(iter(decodings(recipe).values())), recipe.metric
    can_cut = verifies_turns(metric)
    return list(budget_runs(spec, recipe.evaluate.budgets if is_last else (), can_cut=can_cut))


def _job(context: Context, model: str, policy: Policy, spec: RolloutSpec) -> Job:
    recipe, tasks, lookups = context.recipe, context.inputs["tasks"], context.store.lookups
    split, size = recipe.evaluate.split, recipe.sample.tasks_per_shard
    label = f"evaluate {model}{'' if spec.temperature else ', greedy'}"
    # Both models get the same seeds, which narrows the interval on their difference.
    stream, shared = (recipe.seed, "evaluate"), sampler(recipe)
    replicas = recipe.replicas.of("sample", shared.gpus_per_replica)
    rollouts = Rollouts(label, policy, shared, spec, stream, size, lookups, replicas=replicas)
    rollouts = replace(rollouts, max_failure_rate=recipe.score.max_failure_rate)

    def build(draft: Draft) -> None:
        collect(rollouts, read_tasks(tasks, split), draft, watch=False)

    inputs = {"tasks": tasks, **policy.inputs}
    return rollouts_job("attempts", rollouts, build, inputs, split=split)
