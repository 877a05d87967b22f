"""Lists the artifacts that a run needs, so that `gc` keeps them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from driftline.executor.plan import Project
from driftline.stages.shared.planning import Step
from driftline.store.claims import Owner, note_run
from driftline.store.jobs import Store


def folders_used(store: Store, steps: Sequence[Step]) -> Iterator[Path]:
    """The folders that the steps read or write, and the job families they may copy rows from."""
    for step in steps:
        for job in step.jobs:
            yield store.folder(job)
            yield from (artifact.path for artifact in job.inputs.values())
        if step.due and (family := store.family(step.due)):
            yield family


def record_latest_run(project: Project, steps: Sequence[Step], owner: Owner | None) -> None:
    """Records the steps' artifacts as the latest run of `owner`, by default of the recipe."""
    text, recipe = project.text, project.recipe
    # A run with overrides is a trial, so it does not displace the recipe's plain run.
    owner = owner or (str(text.path.resolve()), [recipe.train.method.kind, bool(text.overrides)])
    begun: dict[str, list[str]] = defaultdict(list)
    for step in steps:
        for job in step.jobs:
            begun[step.stage].append(f"{job.stage}/{project.store.folder(job).name}")
    unfinished = {step.stage for step in steps if not step.is_final}
    if steps[-1].round < recipe.rounds.count and not recipe.dataset.is_online:
        unfinished |= begun.keys()  # the later rounds are not among these steps
    finished = {stage: names for stage, names in begun.items() if stage not in unfinished}
    note_run(project.store, owner, finished, begun)
