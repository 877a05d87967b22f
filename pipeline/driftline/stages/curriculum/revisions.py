"""A curriculum step: the failures that the round before recovered from become new tasks."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial

from driftline.core.records import Task, Verdict
from driftline.derive.curriculum import revisions, surplus
from driftline.models.chat import Chat
from driftline.rollouts.dialogue import leaves_no_room
from driftline.scorers.cases import CaseReader
from driftline.stages.shared.planning import Context
from driftline.store.artifacts import Draft
from driftline.store.jobs import Job
from driftline.store.rows import read_rows, task_tables


def job(context: Context) -> Job:
    """The job's inputs are the earlier round's tasks, sample and outcome scores."""
    recipe = context.recipe
    spec = {
        "revise": recipe.curriculum.revise,
        "verify": recipe.curriculum.verify,
        "passing": recipe.outcome_scorer.passing,
        "policy": context.policy.identity(),
        "round": context.round,
    }
    return Job("curriculum", 1, spec, partial(_build, context), context.inputs, holds_model=True)


def _build(context: Context, draft: Draft) -> None:
    chat, sample = Chat.load(context.policy), context.recipe.sample
    drafts = {task.task_id: task for task in _drafts(context)}
    too_long = (name for name, task in drafts.items() if leaves_no_room(chat, sample, task))
    dropped = dict.fromkeys(too_long, "prompt_too_long")
    fitting = [task for name, task in drafts.items() if name not in dropped]
    dropped |= {task.task_id: "unbalanced" for task in surplus(fitting)}
    tasks = [drafts[name] for name in sorted(drafts.keys() - dropped.keys())]
    if not tasks:
        draft.warn("The round before gives no task to revise or verify, so this round has none.")
    draft.write_shard(0, task_tables(tasks))
    draft.write_dropped("tasks", sorted(dropped.items()))
    draft.counts |= Counter(f"to_{task.derived_as}" for task in tasks)
    draft.details |= {"drafts": len(drafts)}
    draft.count_dropped()


def _drafts(context: Context) -> Iterator[Task]:
    recipe, inputs = context.recipe, context.inputs
    reader, scorer = CaseReader.among(inputs.values()), recipe.outcome_scorer
    shards = inputs["sample"].shards("trajectories"), inputs["scores"].shards("scores")
    for played, scored in zip(*shards, strict=True):
        verdicts: dict[str, dict[int | None, Verdict]] = defaultdict(dict)
        for row in read_rows(scored):
            verdicts[row["trajectory_id"]][row["turn"]] = Verdict(row["value"], row["status"])
        for case in reader.sampled(played):
            own = verdicts[case.trajectory.trajectory_id]
            if all(verdict.value is not None for verdict in own.values()):
                turns = (turn for turn in case.trajectory.turns if not turn.tool_status)
                answers = [(turn, scorer.passes(own[turn.turn])) for turn in turns]
                yield from revisions(case.task, answers, context.round, recipe.curriculum)
