"""Chooses the trajectories of one sample that the filter drops. Its one table is `dropped`."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from driftline.core import progress
from driftline.core.errors import BadInputError
from driftline.core.processes import in_processes
from driftline.core.tables import counted
from driftline.stages.filter import conditions
from driftline.stages.filter.copies import pseudonyms
from driftline.stages.filter.screening import Resemblance, Screen
from driftline.stages.shared.planning import Context
from driftline.store.artifacts import Draft, shard_beside
from driftline.store.columns import largest_size, read_columns
from driftline.store.jobs import Job


def job(context: Context, scores: Mapping[str, str]) -> Job:
    """`scores` has the name of each score artifact among the inputs, by its scorer."""
    recipe = context.recipe
    spec = recipe.filter.contents(context.store.lookups)
    spec |= {"scorer": recipe.reward_scorer} if scores else {}
    return Job("filter", 1, spec, partial(_build, context, scores), context.inputs)


def _build(context: Context, scores: Mapping[str, str], draft: Draft) -> None:
    recipe, inputs = context.recipe, context.inputs
    shards = inputs["sample"].shards("trajectories")
    reasons = dict(conditions.refused(recipe, inputs.values(), scores, draft.scratch))
    screen, resemblance = Screen(context, reasons), Resemblance(inputs)
    with progress.bar("filter", len(shards), "shard") as bar:
        for screened in in_processes(screen.shard, shards, largest_size(shards)):
            reasons |= screened.reasons | resemblance.repeats(screened)
            bar.update()
    threshold = recipe.filter.near_duplicates
    repeated = resemblance.near_duplicate_tasks(threshold) if threshold else set()
    rename, total, empty = pseudonyms(context), 0, []
    for index, shard in enumerate(shards):
        names, tasks = read_columns(shard, "trajectory_id", "task_id")
        own = {
            n: "near_duplicate" for n, task in zip(names, tasks, strict=True) if task in repeated
        }
        own |= {name: reasons[name] for name in names if name in reasons}
        own |= _dependents(context, shard, own) if own else {}
        draft.write_dropped("filter", [(rename(n), own[n]) for n in names if n in own], index)
        total += len(names)
        empty += [index] if len(own) == len(names) else []
    draft.count_dropped()
    draft.counts = {"kept": total - sum(draft.counts.values())} | draft.counts
    draft.details["empty_shards"] = empty
    if not draft.counts["kept"]:
        raise BadInputError(
            f"The filter drops all {total:,} trajectories ({counted(draft.counts)}). Loosen it."
        )
    if nulls := Counter(reasons.values())["where_null"]:
        draft.warn(
            f"filter.where is null for {nulls:,} trajectories, as after a failed score, so they "
            "are dropped. To keep them, write coalesce(CONDITION, true)."
        )


def _dependents(context: Context, shard: Path, dropped: Mapping[str, str]) -> dict[str, str]:
    """The other side of a given pair, and the branches of a trajectory, go with it."""
    found: dict[str, str] = {}
    if context.inputs["tasks"].has("logs"):
        logs = shard_beside(shard, "logs", context.inputs["tasks"].path)
        for pair in zip(*read_columns(logs, "trajectory_id", "rejected_id"), strict=True):
            if pair[1] and any(side in dropped for side in pair):
                found |= {side: "other_side_filtered" for side in pair if side not in dropped}
    if (branches := shard_beside(shard, "branches")).exists():
        for name, parent in zip(*read_columns(branches, "trajectory_id", "parent_id"), strict=True):
            if name not in dropped and (parent in dropped or parent in found):  # parents come first
                found[name] = "parent_filtered"
    return found
