"""The train stage: the method's data set becomes a model."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

from driftline.core.errors import BadInputError
from driftline.core.records import Split
from driftline.methods.datasets.imitation import Successes
from driftline.methods.datasets.mixing import scales_of, shares_of
from driftline.stages.shared.planning import Context, Planned, Round
from driftline.stages.train import on_policy
from driftline.store.artifacts import Artifact, Draft
from driftline.store.jobs import Job
from driftline.training.compatibility import corrections, rounding_as_in
from driftline.training.examples import Examples, warn_of_long_rows


def plan(this: Round) -> Planned:
    data = this.recipe.dataset
    if data.is_online:
        return {"train": this.add(job, {}, policy=this.policy)}
    inputs = data.inputs(this["tokenize"], this.inputs) | this["rewrite"] | this["reference"]
    return {"train": this.add(job, inputs, policy=this.policy)}


def job(context: Context) -> Job:
    """The job's inputs are the tasks, the samples, and what the method has derived from them."""
    recipe, is_online = context.recipe, context.recipe.dataset.is_online
    spec = recipe.train.identity() | {
        "policy": context.policy.identity(),
        "seed": recipe.seed_of_training,
    }
    if is_online:
        spec |= on_policy.sampling_spec(context)
    else:
        spec["round"] = context.round
        if isinstance(recipe.dataset, Successes):
            spec["passing"] = recipe.outcome_scorer.passing
        spec |= {"mix": recipe.source_weights} if recipe.source_weights else {}
        spec |= corrections(context.policy, recipe.train, context.store.lookups)
    build = partial(on_policy.build if is_online else _build, context)
    inputs, launch = context.inputs_and_policy, recipe.train.launch
    return Job("train", 2, spec, build, inputs, holds_model=True, launch=launch)


def _build(context: Context, draft: Draft) -> None:
    recipe, inputs = context.recipe, context.inputs
    settings, data = recipe.train, recipe.dataset
    if (problem := data.why_no_signal(inputs)) and not settings.allow_no_signal:
        raise BadInputError(
            f"There is no signal: {problem} To train all the same, set train.allow_no_signal=true."
        )
    for warning in data.warnings(inputs):
        draft.warn(warning)
    is_own_sample = any(one.manifest.spec.get("keeps_ids") for one in inputs.values())
    if recipe.needs_plain_samples and recipe.trajectories and not is_own_sample:
        draft.warn(
            f"{data.assuming_plain_samples} assume plain samples from the policy. On logs from "
            "another model or sampler, this is only reward-weighted training on them."
        )
    limit, weights = context.longest_row, recipe.source_weights
    scales = scales_of(weights, data, inputs, limit, draft.scratch / "unweighted.arrow")

    def dataset(split: Split) -> tuple[Examples, Any]:
        examples = Examples(settings.method.share, limit, scales)
        return examples, data.for_trainer(inputs, split, examples, draft.scratch / f"{split}.arrow")

    training, train_set = dataset("train")
    validation, validation_set = dataset("validation")
    _require_rows(training, inputs.get("weigh"))
    _account(training, validation, draft)
    if weights:
        draft.details["sources"] = shares_of(weights, training)
        for name in (name for name in weights if not training.by_source[name]["rows"]):
            draft.warn(
                f"The source {name} gives no row to train on. `dropped` has the reasons, under ids "
                f"that start with '{name}:'."
            )
    draft.details["held_out"] = data.held_out(inputs)
    if settings.keep_best and not len(validation_set):
        raise BadInputError("train.keep_best needs validation rows. Raise tasks.validation.")

    from driftline.training.fit import Fit
    from driftline.training.loading import uses_bf16

    for artifact in inputs.values():
        if artifact.manifest.details.get("bf16") not in (None, uses_bf16(settings)):
            raise BadInputError(
                f"{artifact.path} was computed on a machine where train.precision=auto means "
                "another precision, which would shift every log-ratio. Name the precision."
            )
    per_task = data.examples_per_task(training, len(train_set))
    tasks_per_step = max(1, int(settings.batch_size / per_task))
    policy = rounding_as_in(inputs.values(), context.policy)
    seed, longest = recipe.seed_of_training, training.longest * len(data.sides)
    fit = Fit(policy, settings, settings.method, seed, tasks_per_step, longest, context.round)
    fit = replace(fit, heads=data.heads(inputs))
    fit.run(fit.trainer(train_set, validation_set, draft.scratch), draft)


def _require_rows(training: Examples, weigh: Artifact | None) -> None:
    if training.counts["rows"]:
        return
    reasons = Counter(training.dropped.values())
    if reasons["too_long"]:
        fix = "They are longer than train.max_length or the policy's context. Raise that."
    elif reasons["no_advantage"] or reasons["not_kept"]:
        fix = "No finished turn passes credit.weights and credit.rule. Raise sample.per_task."
    elif reasons["unsolved"] or reasons["cut_off"]:
        fix = (
            f"SFT takes successes in which no turn was cut off, and {reasons['cut_off']} "
            f"trajectories have such a turn and {reasons['unsolved']} more are unsolved. Raise "
            "sample.max_tokens or sample.per_task, lower the scorer's pass_at, or train on "
            "demonstrations (train.data)."
        )
    elif weigh and weigh.manifest.counts.get("dropped_never_solved"):
        fix = "No training task was solved: set weigh.drop_unsolved=false to keep them."
    else:
        fix = "The `dropped` table has each row's reason."
    raise BadInputError(f"No row is left to train on. {fix}")


def _account(training: Examples, validation: Examples, draft: Draft) -> None:
    draft.counts |= training.counts
    draft.counts["validation_rows"] = validation.counts["rows"]
    draft.details |= {"trained": len(training.kept), "validated": len(validation.kept)}
    draft.write_dropped("train", (training.dropped | validation.dropped).items())
    draft.count_dropped()
    warn_of_long_rows(draft)
