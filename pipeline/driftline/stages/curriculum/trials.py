"""Rollouts that only serve to choose tasks, and their scores."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from driftline.core.overlap import overlapped
from driftline.rollouts.collection import collect
from driftline.scorers.base import Scorer, Verdicts
from driftline.scorers.cases import Case, CaseReader
from driftline.scorers.results import limiting_failures, score_table, usage_counts
from driftline.stages.shared.planning import Context
from driftline.store.artifacts import Draft
from driftline.store.jobs import Job
from driftline.store.rows import read_tasks


def attempts_job(context: Context, per_task: int) -> Job:
    """Plays the round's training tasks, or the `drafts` if those are among the inputs."""
    rollouts, drafts = context.rollouts("pilot", "pilot", per_task), context.inputs.get("drafts")

    def build(draft: Draft) -> None:
        tasks = read_tasks(drafts) if drafts else context.tasks_of_the_round()
        training = [task for task in tasks if task.split == "train"]
        collect(rollouts, training, draft, watch=context.round == 1 and not drafts)

    return context.sampling_job("attempts", rollouts, build)


def scores_job(context: Context, name: str) -> Job:
    """The job's inputs are the tasks and the `attempts`."""
    scorer = context.recipe.scorers[name]

    def build(draft: Draft) -> None:
        usage = Counter[str]()
        for index, results in enumerate(judged(context, scorer, usage)):
            draft.write_shard(index, {"scores": score_table(scorer, name, results)})
        draft.counts |= usage_counts(usage)

    spec = {"name": name, "scorer": scorer.judgement(context.store.lookups)}
    return Job("attempts", 1, spec, build, context.inputs, holds_model=scorer.holds_model)


def judged(
    context: Context, scorer: Scorer, usage: Counter[str]
) -> Iterator[list[tuple[Case, Verdicts]]]:
    """Scores each shard of the `attempts`."""
    reader, attempts = CaseReader.among(context.inputs.values()), context.inputs["attempts"]
    with (
        scorer.opened(context.store, usage) as scoring,
        limiting_failures(scoring, "of the pilot", context.recipe.score.max_failure_rate) as score,
    ):

        def of(shard: Path) -> list[tuple[Case, Verdicts]]:
            cases = reader.sampled(shard)
            return list(zip(cases, score(cases), strict=True))

        size = context.recipe.sample.tasks_per_shard * attempts.manifest.spec["per_task"]
        yield from overlapped(scorer.batches_at_once(size), of, attempts.shards("trajectories"))
