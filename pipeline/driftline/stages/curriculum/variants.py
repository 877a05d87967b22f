"""A curriculum step: variants of some training tasks are written, tried, and added to the round.

As with the pilot, the trials are not trained on, since their luck chose the tasks.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

from driftline.core.records import Task, Verdict
from driftline.methods.variants import TaskTransform, Trial, Variant
from driftline.models.chat import Chat
from driftline.rollouts.dialogue import leaves_no_room
from driftline.scorers.results import usage_counts
from driftline.stages.curriculum import trials
from driftline.stages.shared.planning import Context, Planned, Round
from driftline.store.artifacts import Artifact, Draft
from driftline.store.jobs import Job
from driftline.store.rows import read_tasks, scan, task_tables, whole_scores

_SOURCE = "driftline_variant_of"
"""The column that names a variant's original."""


def plan(this: Round, transform: TaskTransform) -> Artifact | None:
    """The artifact of the variants that are kept."""
    made = _trial(this, transform, "tasks", {})
    if context := this.context(made, this.policy):
        made["drafts"] = drafts = this.prepare("drafts", _drafts_job(context, transform))
        if drafts and drafts.manifest.details["usable"]:
            made |= _trial(this, transform, "variants", {"drafts": drafts})
    return this.add(partial(_choice_job, transform=transform), made, "variants")


def _trial(this: Round, transform: TaskTransform, of: str, tasks: Planned) -> Planned:
    """Attempts at the round's training tasks, or at the drafts, and their scores."""
    context, name = this.context(tasks, this.policy), f"attempts at {of}"
    playing = trials.attempts_job(context, transform.attempts) if context else None
    played = this.prepare(name, playing) if playing else None
    made = {name: played}
    if context := this.context(tasks | {"attempts": played}, False):
        for scorer in dict.fromkeys([this.recipe.reward_scorer, *transform.reads()]):
            label = f"{scorer} on {of}"
            made[label] = this.prepare(label, trials.scores_job(context, scorer))
    return made


def _drafts_job(context: Context, transform: TaskTransform) -> Job:
    recipe, outcome = context.recipe, context.recipe.outcome_scorer

    def build(draft: Draft) -> None:
        tried, usage = _trials(context), Counter[str]()
        training = read_tasks(context.inputs["tasks"], "train")
        tasks = [
            t for t in training if t.task_id in tried and transform.needs_variants(tried[t.task_id])
        ]
        with transform.writer.writing(context.store, usage, recipe.score.max_failure_rate) as write:
            replies = write([transform.prompt(task, tried[task.task_id]) for task in tasks])
        chat, drafts, dropped = Chat.load(context.policy), [], []
        for task, reply in zip(tasks, replies, strict=True):
            unwritten = [Variant("all", problem="writer_failed")]
            for variant in transform.variants(task, reply, outcome) if reply else unwritten:
                new = _as_task(task, variant, context.round)
                too_long = "prompt_too_long" if leaves_no_room(chat, recipe.sample, new) else None
                if problem := variant.problem or too_long:
                    dropped.append((new.task_id, problem))
                else:
                    drafts.append(new)
        draft.write_shard(0, task_tables(drafts))
        draft.write_dropped("tasks", dropped)
        draft.details["usable"] = len(drafts)
        draft.counts["tasks_in_need"] = len(tasks)
        draft.counts |= usage_counts(usage, "writer")

    spec = _spec(context, transform) | {"policy": context.policy.identity()}
    return Job("curriculum", 1, spec, build, context.inputs, holds_model=True)


def _choice_job(context: Context, transform: TaskTransform) -> Job:
    def build(draft: Draft) -> None:
        written, tried = context.inputs["drafts"], _trials(context)
        dropped = [(row["id"], row["reason"]) for row in written.read("dropped").to_pylist()]
        families: dict[str, list[Task]] = defaultdict(list)
        for task in read_tasks(written):
            families[task.columns[_SOURCE]].append(task)
        reasons: dict[Task, str | None] = {}
        for source, family in families.items():
            own = [tried.get(task.task_id, Trial()) for task in family]
            reasons |= zip(family, transform.drop_reasons(tried[source], own), strict=True)
        kept = [task for task, reason in reasons.items() if not reason]
        dropped += ((task.task_id, reason) for task, reason in reasons.items() if reason)
        draft.write_shard(0, task_tables(kept))
        draft.write_dropped("tasks", dropped)
        draft.counts |= {"variants": len(kept)} | written.manifest.counts
        draft.details["drafts"] = len(kept) + len(dropped)
        draft.count_dropped()
        if not kept:
            draft.warn(
                f"No variant is kept, for {draft.counts['tasks_in_need']} task(s) in need of one, "
                "so this round has only the originals. The `dropped` table has any reasons."
            )

    return Job("curriculum", 1, _spec(context, transform), build, context.inputs)


def _spec(context: Context, transform: TaskTransform) -> dict[str, Any]:
    lookups = context.store.lookups
    metric = context.recipe.outcome_scorer.judgement(lookups)
    return transform.contents(lookups) | {"metric": metric, "round": context.round}


def _as_task(original: Task, variant: Variant, round_number: int) -> Task:
    name = f"{original.task_id}:r{round_number}-{variant.label}"
    columns = {**original.columns, _SOURCE: original.task_id}
    return replace(original, task_id=name, prompt=variant.prompt, columns=columns, identity=None)


def _trials(context: Context) -> dict[str, Trial]:
    """By task, from all the attempts and scores among the job's inputs."""
    name, outcome = context.recipe.reward_scorer, context.recipe.outcome_scorer
    scores = whole_scores(context.inputs).drop_nulls("value")
    rows = scores.join(scan("trajectories", context.inputs), on="trajectory_id")
    passes: dict[str, list[bool]] = defaultdict(list)
    values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    columns = rows.select("task_id", "scorer", "value", "status").collect()
    for task, scorer, value, status in columns.iter_rows():
        if scorer == name:
            passes[task].append(outcome.passes(Verdict(value, status)))
        if status != "truncated":
            values[task][scorer].append(value)
    return {task: Trial(sum(own), own.count(False), values[task]) for task, own in passes.items()}
