"""A curriculum step: a few rollouts of each training task decide how many it gets later.

These rollouts are not trained on: tasks are chosen by their luck, which would bias the weights.
"""

from collections import Counter, defaultdict
from functools import partial
from itertools import chain
from statistics import fmean

from driftline.core.errors import BadInputError
from driftline.derive.curriculum import allocate_rollouts
from driftline.scorers.results import usage_counts
from driftline.stages.curriculum.trials import judged
from driftline.stages.shared.planning import Context
from driftline.store.artifacts import Draft
from driftline.store.jobs import Job


def job(context: Context) -> Job:
    """The job's inputs are the round's tasks and the `attempts`."""
    recipe, scorer = context.recipe, context.recipe.outcome_scorer
    spec = recipe.curriculum.model_dump(include={"pilot", "min_success", "max_success"}) | {
        "rollouts": recipe.sample.per_task,
        "metric": scorer.contents(context.store.lookups),
        "passing": scorer.passing,
        "round": context.round,
    }
    build = partial(_build, context)
    return Job("curriculum", 1, spec, build, context.inputs, holds_model=scorer.holds_model)


def _build(context: Context, draft: Draft) -> None:
    recipe, usage = context.recipe, Counter[str]()
    successes = _successes(context, usage)
    counts = allocate_rollouts(successes, recipe.sample.per_task, recipe.curriculum)
    if not (selected := sum(map(bool, counts.values()))):
        never, always = (list(successes.values()).count(edge) for edge in (0, 1))
        raise BadInputError(
            f"The pilot found no task of middling success: of {len(successes)}, {never} were never "
            f"solved and {always} always. Raise curriculum.pilot, widen its min_success and "
            "max_success, or choose other tasks."
        )
    rows = [
        {"task_id": task, "success": success, "rollouts": counts[task], "round": context.round}
        for task, success in successes.items()
    ]
    draft.write_shard(0, {"pilot": rows})
    draft.counts |= {"selected": selected, "not_selected": len(counts) - selected}
    draft.counts |= {"rollouts": sum(counts.values())} | usage_counts(usage)


def _successes(context: Context, usage: Counter[str]) -> dict[str, float | None]:
    """Each task's share of passing attempts, or None if all of its scores failed."""
    scorer = context.recipe.outcome_scorer
    passes: dict[str, list[bool]] = defaultdict(list)
    for case, own in chain.from_iterable(judged(context, scorer, usage)):
        is_known = own[None].value is not None
        passes[case.task.task_id] += [scorer.passes(own[None])] if is_known else []
    return {task: fmean(known) if known else None for task, known in passes.items()}
