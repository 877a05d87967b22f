"""Finds the tasks whose gold answers cannot be read, so that `skip_bad_rows` can leave them out.

What is readable depends on the scorers, which a source knows nothing of. So the source is read
once as it is, and only if that shows such tasks, again without them.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType

from driftline.core.concurrency import batched, in_threads
from driftline.core.hashing import digest
from driftline.core.records import Task
from driftline.environments import Environment, verifier_of
from driftline.methods.rewrites import Rewriter
from driftline.recipe.defaults import settled
from driftline.recipe.scoring import USUAL_VERIFIER
from driftline.recipe.sections import Recipe
from driftline.rollouts.branching import Branching
from driftline.scorers.base import Scorer
from driftline.scorers.cases import CaseReader
from driftline.scorers.given import Given
from driftline.scorers.gold_probe import GoldProbe
from driftline.scorers.judges.base import Judge
from driftline.store.artifacts import Artifact, Draft
from driftline.store.jobs import Job, Store

Reader = Scorer | Environment | Branching | Rewriter
Unreadable = Mapping[str, str]
"""What is wrong with each task's gold answer, by the task's id."""

ALL_READABLE: Unreadable = MappingProxyType({})

_THREADS = 4
_AT_ONCE = 4096


def gold_problems(
    tasks: Iterable[Task], readers: Sequence[Reader]
) -> Iterator[tuple[Task, str | None]]:
    """Each task, with the first reader's objection to its gold answer."""
    checks = [reader.gold_problem for reader in readers if not isinstance(reader, Given)]

    def problem(task: Task) -> str | None:
        if task.derived_as == "verify":  # its answer is yes or no, whatever the verifier
            return None
        return next(filter(None, (check(task) for check in checks)), None)

    for batch in batched(tasks if checks else (), _AT_ONCE):
        yield from zip(batch, in_threads(_THREADS, problem, batch), strict=True)


def evaluators_of(recipe: Recipe) -> list[Reader]:
    """What reads the gold answers in an evaluation."""
    return [recipe.evaluation_environment, recipe.metric]


def skipping_unreadable(
    job: Job,
    recipe: Recipe,
    store: Store,
    readers: Callable[[Recipe], list[Reader]],
    sources: Mapping[str, bool],
) -> Job:
    """The tasks job, or once its artifact shows unreadable answers, one that skips their rows.

    `sources` has the prefix of each source's ids, and whether it skips bad rows.
    """
    if not any(sources.values()):
        return job
    own = [verifier_of(one) or one for one in (*readers(recipe), USUAL_VERIFIER)]
    versions = [getattr(one, "verdicts_version", 1) for one in own]
    question = "unreadable gold", job.key, [one.identity() for one in readers(recipe)], versions
    done = store.find(job)
    if not (done or store.lookups.knows(question)):
        return job

    def find() -> str:
        assert done
        return json.dumps(_unreadable(done, readers(settled(recipe, done.manifest)), sources))

    if not (found := json.loads(store.lookups.remember(question, find))):
        return job
    spec = {**job.spec, "unreadable_gold": digest(sorted(found))}
    return replace(job, spec=spec, build=partial(job.build, unreadable=found), supersedes=job)


def _unreadable(tasks: Artifact, readers: list[Reader], sources: Mapping[str, bool]) -> Unreadable:
    """A source with no readable answer keeps its rows, since its settings are at fault."""
    direct = [one for one in readers if not isinstance(one, Judge | GoldProbe)]
    found: dict[str, str] = {}
    skipping, readable = [prefix for prefix, skips in sources.items() if skips], set[str]()
    for task, why in gold_problems(CaseReader(tasks).distinct_tasks(), direct):
        if why:
            found[task.task_id] = f"its answer {task.answer[:80]!r} is unreadable: {why}"
        else:
            readable.update(filter(task.task_id.startswith, skipping))
    return {name: why for name, why in found.items() if name.startswith(tuple(readable))}


def report_skipped(
    draft: Draft, unreadable: Unreadable, ids: Sequence[str]
) -> list[tuple[str, str]]:
    """Warns of the rows of those tasks, and gives the id and reason of each for `dropped`."""
    if ids:
        name, why = next(iter(unreadable.items()))
        draft.warn(
            f"Skipped {len(ids)} bad row(s) for their gold answers. The first: task {name}, {why}."
        )
    return [(name, "bad_row") for name in ids]
