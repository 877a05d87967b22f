"""The tasks stage: rows become tasks with stable ids and splits."""

from collections import Counter
from dataclasses import replace

from driftline.core.errors import BadInputError, DriftlineError
from driftline.core.records import Split, Task, by_split
from driftline.environments import Environment
from driftline.recipe.sections import Recipe
from driftline.sources.joining import joined
from driftline.sources.kinds import Released
from driftline.sources.rows import RowValidator
from driftline.sources.splits import content_of, identity_of, normalise_prompt, separate
from driftline.sources.tasks import ReadTask, TasksSpec, load_tasks
from driftline.stages.shared import logs, released
from driftline.stages.shared.gold import (
    ALL_READABLE,
    Reader,
    Unreadable,
    evaluators_of,
    report_skipped,
    skipping_unreadable,
)
from driftline.store.artifacts import Artifact, Draft
from driftline.store.jobs import Job, Store
from driftline.store.lookups import Lookups
from driftline.store.rows import read_tasks, task_tables

_EXPLANATIONS = {
    "duplicate": "as duplicates of an earlier row",
    "prompt_also_in_holdout": "because their prompt also occurs in the holdout split",
    "prompt_also_in_validation": "because their prompt also occurs in the validation split",
    "prompt_too_long": "because their prompt is longer than tasks.max_prompt_chars",
    "too_few_to_join": "because tasks.join left them over",
}


def first_job(recipe: Recipe, store: Store) -> Job:
    """The job that reads the recipe's source. It precedes the rounds, so this has no `plan`."""
    if recipe.release:
        return released.tasks_job(recipe.release)
    if recipe.trajectories:
        return logs.tasks_job(recipe.trajectories, store)
    assert recipe.tasks
    return _job_in(recipe.sample.environment, recipe.tasks, store)


def evaluation_tasks(recipe: Recipe, store: Store) -> Job | None:
    if (own := recipe.evaluate.tasks) is None:
        return None
    job = _job_in(recipe.evaluation_environment, own, store, recipe.evaluate.split)
    return skipping_unreadable(job, recipe, store, evaluators_of, {"": own.skip_bad_rows})


def with_readable_gold(first: Job, recipe: Recipe, store: Store) -> Job:
    """`first_job`, without the rows whose gold answers `skip_bad_rows` is to leave out."""
    if recipe.tasks:
        sources = {"": recipe.tasks.skip_bad_rows and recipe.tasks.join == 1}
    elif recipe.trajectories and recipe.scores("sample") and not recipe.release:
        sources = {prefix: one.skip_bad_rows for prefix, one in recipe.trajectories.entries.items()}
    else:
        return first
    return skipping_unreadable(first, recipe, store, _readers, sources)


def _readers(recipe: Recipe) -> list[Reader]:
    readers: list[Reader] = [*recipe.scorers.values(), *filter(None, [recipe.rewriter])]
    if recipe.trajectories:
        return readers
    if (branching := recipe.sample.branching) and branching.edits_the_prompt:
        readers.append(branching)
    evaluators = [] if recipe.evaluate.tasks else evaluators_of(recipe)
    return [recipe.sample.environment, *readers, *evaluators]


def _job_in(
    environment: Environment, spec: TasksSpec, store: Store, only: Split | None = None
) -> Job:
    if environment.reads_whole_task:
        spec = spec.with_defaults(known_by="whole_task")

    def is_wrong(done: Artifact) -> bool:
        """Version 0.1 told tasks apart by their prompts, however many answers one had."""
        # Such rows were always warned of, as left out or as repeats.
        if spec.known_by or not done.manifest.warnings:
            return False
        if any(task.identity for task in read_tasks(done)):
            return False
        rows = load_tasks(spec, store.lookups, RowValidator("tasks", skips=True), only)
        return any(row.task.identity for row in rows)

    return store.rekey_if_wrong(job(spec, store.lookups, only), "known_by", is_wrong)


def job(spec: TasksSpec, lookups: Lookups, only: Split | None = None) -> Job:
    """With `only`, every row goes to that split: these are the tasks of `evaluate`."""
    contents = spec.contents(lookups)

    def build(draft: Draft, unreadable: Unreadable = ALL_READABLE) -> None:
        validator = RowValidator("evaluate.tasks" if only else "tasks", spec.skip_bad_rows)
        rows = list(load_tasks(spec, lookups, validator, only))
        if only:
            rows = [replace(row, task=replace(row.task, split=only)) for row in rows]
        if spec.contents(lookups) != contents:  # the key would stand for other rows
            raise DriftlineError("A task file changed while it was being read. Run again.")
        _write(spec, rows, validator, only or "train", unreadable, draft)

    releases = {name: s.artifact for name, s in spec.sources.items() if isinstance(s, Released)}
    return Job("tasks", 2, contents | ({"only": only} if only else {}), build, releases)


def _write(
    spec: TasksSpec,
    rows: list[ReadTask],
    validator: RowValidator,
    needed: Split,
    unreadable: Unreadable,
    draft: Draft,
) -> None:
    skipped = validator.report(draft)
    places = {id(row.task): row.place for row in rows}
    tasks, dropped = separate(row.task for row in rows)
    if limit := spec.max_prompt_chars:
        dropped += [(task, "prompt_too_long") for task in tasks if len(task.prompt) > limit]
        tasks = [task for task in tasks if len(task.prompt) <= limit]
    skipped += report_skipped(
        draft, unreadable, [t.task_id for t in tasks if t.task_id in unreadable]
    )
    tasks = [task for task in tasks if task.task_id not in unreadable]

    owners: dict[str, Task] = {}
    for task in tasks:
        if (owner := owners.setdefault(task.task_id, task)) is not task:
            raise BadInputError(
                f"{places[id(task)]}: the id '{task.task_id}' also names another task "
                f'({places[id(owner)]}). Point tasks.id at a unique column, or set it to "" to '
                "derive ids from the content."
            )

    whole, left_over = joined(tasks, spec.join) if spec.join > 1 else (tasks, [])
    dropped += [(task, "too_few_to_join") for task in left_over]
    reasons = Counter(reason for _, reason in dropped)
    for reason, count in reasons.items():
        first = next(places[id(task)] for task, why in dropped if why == reason)
        draft.warn(f"Left out {count} row(s) {_EXPLANATIONS[reason]}. The first: {first}.")
    if repeats := len(tasks) - len(set(map(identity_of, tasks))):
        draft.warn(
            f"Kept {repeats} task(s) that repeat a prompt with another answer or system text."
        )
    if not spec.known_by and (sharing := sum(bool(task.identity) for task in tasks)):
        draft.warn(
            f"{sharing} tasks share prompts and differ in their answers, so a prompt may be in "
            "several splits. If those answers are no secrets of a game, set tasks.known_by=prompt."
        )
    placed = {(normalise_prompt(t.prompt), t.answer, t.split) for t in tasks if t.answer}
    if in_two := len(placed) - len({(prompt, answer) for prompt, answer, _ in placed}):
        draft.warn(
            f"{in_two} prompt(s) are in two splits with the same answer, since their rows differ "
            "in other columns. If those do not change the task, set tasks.known_by=prompt."
        )
    tasks = whole

    splits = Counter(task.split for task in tasks)
    if not splits[needed]:
        raise BadInputError(
            f"None of the {len(rows)} row(s) is left for the {needed} split. Add tasks, or lower "
            "tasks.holdout and tasks.validation."
        )
    draft.counts |= {"rows": len(rows) + len(validator.skipped)}
    draft.counts |= by_split(splits)
    if spec.join > 1:
        draft.counts["joined"] = spec.join * len(tasks)
    # Sorted by id, so that the order of the source's rows changes nothing downstream.
    tasks.sort(key=lambda task: task.task_id)
    draft.write_shard(0, task_tables(tasks))
    draft.write_dropped("tasks", [*skipped, *((task.task_id, why) for task, why in dropped)])
    draft.count_dropped()
    if spec.demonstration:
        # By content, so that a duplicate row can supply what the kept one lacks.
        given = {
            content_of(row.task): row.demonstration for row in reversed(rows) if row.demonstration
        }
        shown = [task for task in tasks if task.split != "holdout" and content_of(task) in given]
        table = [{"task_id": task.task_id, "messages": given[content_of(task)]} for task in shown]
        draft.write_shard(0, {"demonstrations": table})
        draft.counts["demonstrations"] = len(table)
