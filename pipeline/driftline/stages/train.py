"""The train stage: weights, pairs, labels or plain trajectories become a model."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

from driftline.core.errors import BadInputError
from driftline.core.records import Split
from driftline.models.chat import Chat
from driftline.stages import Context
from driftline.store.artifacts import Artifact, Draft
from driftline.store.jobs import Job
from driftline.training.compatibility import corrections, rounding_as_in
from driftline.training.data import TrainingData
from driftline.training.examples import Examples, as_dataset, warn_of_long_rows


def job(context: Context) -> Job:
    """Its inputs are the tasks, the samples, and what the method has derived from them."""
    recipe = context.recipe
    spec = recipe.train.identity() | {
        "policy": context.policy.identity(),
        "seed": recipe.seed,
        "round": context.round,
    }
    if recipe.train.method == "sft" and not recipe.imitates_demonstrations:
        spec["passing"] = recipe.scorers[recipe.reward_scorer].passing
    spec |= corrections(context.policy, recipe.train, context.store.lookups)
    build = partial(_build, context)
    inputs, launch = context.inputs_and_policy, recipe.train.launch
    return Job("train", 2, spec, build, inputs, holds_model=True, launch=launch)


def _build(context: Context, draft: Draft) -> None:
    recipe, inputs = context.recipe, context.inputs
    settings, weigh = recipe.train, inputs.get("weigh")
    outcome = recipe.scorers[recipe.reward_scorer]
    is_graded = outcome.is_graded or len(recipe.reward.terms) > 1
    problem = weigh and _no_signal(weigh.manifest.details, is_graded, bool(recipe.trajectories))
    if (credit := inputs.get("credit")) and not credit.manifest.details["turns_with_an_advantage"]:
        problem = (
            "There is no signal: no training turn has an advantage other than 0. Raise "
            "sample.per_task, or choose tasks that are solved some of the time."
        )
    if problem and not settings.allow_no_signal:
        raise BadInputError(f"{problem} To train all the same, set train.allow_no_signal=true.")

    if weigh and recipe.trajectories and not inputs["sample"].manifest.spec["keeps_ids"]:
        draft.warn(
            "DRIFT's weights assume plain samples from the policy. On logs from another model or "
            "sampler, this is reward-weighted SFT on their last turns."
        )

    data = TrainingData(settings, recipe.seed, inputs, outcome.passing)
    context_limit = Chat.load(context.policy).context_limit  # which an imported row may exceed

    def dataset(split: Split) -> tuple[Examples, Any]:
        examples = Examples(min(settings.max_length or context_limit, context_limit))
        return examples, as_dataset(data.by_task(split, examples), draft.scratch / f"{split}.arrow")

    training, train_set = dataset("train")
    validation, validation_set = dataset("validation")
    _require_rows(training, weigh)
    _account(training, validation, draft)
    draft.details["held_out"] = data.held_out()
    if settings.keep_best and not len(validation_set):
        raise BadInputError("train.keep_best needs validation rows. Raise tasks.validation.")

    from driftline.training.fit import Fit
    from driftline.training.model import uses_bf16

    for artifact in inputs.values():
        if artifact.manifest.details.get("bf16") not in (None, uses_bf16(settings)):
            raise BadInputError(
                f"{artifact.path} was computed on a machine where train.precision=auto means "
                "another precision, which would shift every log-ratio. Name the precision."
            )
    if weigh:  # DRIFT's batch is counted before thinning
        counted = (training.counts["rows"] + len(training.dropped)) / len(train_set)
        per_task = (
            counted if recipe.trajectories or recipe.curriculum.pilot else recipe.sample.per_task
        )
    else:
        per_task = training.counts["pairs" if settings.uses_pairs else "rows"] / len(train_set)
    tasks_per_step = max(1, int(settings.batch_size / per_task))
    policy = rounding_as_in(inputs.values(), context.policy)
    fit = Fit(policy, settings, recipe.seed, tasks_per_step, training.longest, context.round)
    fit.run(fit.trainer(train_set, validation_set, draft.scratch), draft)


def _no_signal(weighing: Mapping[str, Any], is_graded: bool, is_imported: bool) -> str | None:
    if not weighing["scored"]:
        return "There is no signal: every score failed. The `detail` column of `scores` says why."
    if not weighing["successes"] and not is_graded:
        return (
            f"There is no signal: none of the {weighing['scored']} training trajectories is a "
            "success, so DRIFT would imitate wrong answers. Check tasks.answer, raise "
            "sample.max_tokens or sample.per_task, or choose a stronger policy.model."
        )
    if not weighing["tasks_with_unequal_returns"]:
        fix = "Raise sample.per_task or sample.temperature, or choose harder tasks."
        if is_imported:
            fix = "Give the attempts at one task the same task_id, or train with mkto or sft."
        return (
            "There is no signal: the returns are equal within every task, so every weight is 1. "
            + fix
        )
    return None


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
