"""The train stage: weighted trajectories become a model."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from driftline.errors import BadInputError
from driftline.models.policy import Policy
from driftline.recipe.sections import Recipe
from driftline.records import Split
from driftline.store.artifacts import Artifact, Draft
from driftline.store.jobs import Job
from driftline.store.rows import read_tasks, stream_groups
from driftline.training.examples import Examples, as_dataset


def job(recipe: Recipe, policy: Policy, tasks: Artifact, sample: Artifact, weigh: Artifact) -> Job:
    settings = recipe.train
    tasks_per_step = max(1, settings.batch_size // recipe.sample.per_task)

    def build(draft: Draft) -> None:
        if (problem := _no_signal(weigh.manifest.details)) and not settings.allow_no_signal:
            raise BadInputError(f"{problem} To train all the same, set train.allow_no_signal=true.")

        from driftline.training.fit import Fit

        table = weigh.read("weights")
        weights = dict(
            zip(table["trajectory_id"].to_pylist(), table["weight"].to_pylist(), strict=True)
        )

        def dataset(split: Split, thinning: float) -> tuple[Examples, Any]:
            wanted = {task.task_id for task in read_tasks(tasks, split)}
            groups = (group for group in stream_groups(sample) if group[0].task_id in wanted)
            examples = Examples(weights, thinning, settings.max_length, recipe.seed)
            return examples, as_dataset(examples.items(groups), draft.scratch / f"{split}.arrow")

        training, train_set = dataset("train", settings.thinning)
        validation, validation_set = dataset("validation", 0.0)
        _require_rows(training, weigh)
        _account(training, validation, draft)
        if settings.keep_best and not len(validation_set):
            raise BadInputError("train.keep_best needs validation rows. Raise tasks.validation.")
        fit = Fit(policy, settings, recipe.seed, tasks_per_step, training.longest)
        fit.run(train_set, validation_set, draft)

    spec = settings.identity() | {"policy": policy.identity(), "seed": recipe.seed}
    inputs = {"tasks": tasks, "sample": sample, "weigh": weigh}
    return Job("train", 1, spec, build, inputs, holds_model=True)


def _no_signal(weighing: Mapping[str, Any]) -> str | None:
    if not weighing["scored"]:
        return "There is no signal: every score failed. The `detail` column of `scores` says why."
    if not weighing["successes"]:
        return (
            f"There is no signal: none of the {weighing['scored']} training trajectories is a "
            "success, so DRIFT would imitate wrong answers. Check tasks.answer, raise "
            "sample.max_tokens or sample.per_task, or choose a stronger policy.model."
        )
    if not weighing["tasks_with_unequal_returns"]:
        return (
            "There is no signal: the returns are equal within every task, so every weight is 1. "
            "Raise sample.per_task or sample.temperature, or choose harder tasks."
        )
    return None


def _require_rows(training: Examples, weigh: Artifact) -> None:
    if training.counts["rows"]:
        return
    if "too_long" in training.dropped.values():
        fix = "Raise train.max_length."
    elif weigh.manifest.counts.get("dropped_never_solved"):
        fix = "No training task was solved: set weigh.drop_unsolved=false to keep them."
    else:
        fix = "The `dropped` table has each row's reason."
    raise BadInputError(f"No row is left to train on. {fix}")


def _account(training: Examples, validation: Examples, draft: Draft) -> None:
    dropped = training.dropped | validation.dropped
    reasons = Counter(dropped.values())
    if reasons["too_long"]:
        draft.warn(f"Left out {reasons['too_long']} row(s) that are longer than train.max_length.")
    draft.counts |= training.counts
    draft.counts["validation_rows"] = validation.counts["rows"]
    draft.counts |= {f"dropped_{reason}": count for reason, count in reasons.items()}
    rows = [{"stage": "train", "id": name, "reason": reason} for name, reason in dropped.items()]
    draft.write_shard(0, {"dropped": rows})
