"""The filter stage: chooses the trajectories to drop, and copies the round's data without them.

The copies, redacted if the recipe says so, stand in for the tasks, the samples and the scores in
all later stages but `evaluate`. The originals stay, so another filter samples and scores nothing.
"""

from functools import partial

from driftline.methods.datasets.base import score_input
from driftline.stages import UNFILTERED
from driftline.stages.filter import choosing, copies
from driftline.stages.shared.planning import Planned, PolicyToRun, Round
from driftline.store.artifacts import Artifact


def plan(this: Round) -> Planned:
    recipe, samples, made = this.recipe, this["sample"], Planned()
    if not recipe.filter:
        return {}
    choices = {source: _choose(this, source) for source in samples}
    # A task goes with its last trajectory, unless another sample or round may need it.
    is_only = len(samples) == 1 and recipe.rounds.count == 1
    own = {"choice": choices["sample"], "sample": samples["sample"]} if is_only else {}
    for name, tasks in ({"tasks": this.tasks} | this.derived_tasks).items():
        made[name] = this.add(copies.tasks_job, {UNFILTERED: tasks, **own}, name)
    for source, choice in choices.items():
        inputs = {UNFILTERED: samples[source], "choice": choice}
        inputs |= {"logs": made["tasks"]} if recipe.trajectories else {}
        policy: PolicyToRun = False
        if recipe.filter.personal_data and not recipe.trajectories:  # its ids must change too
            policy = this.start if source == "demonstrations" else this.policy
        needed = recipe.trains_on(source)
        made[source] = this.add(copies.sample_job, inputs, source, policy=policy, needed=needed)
        for scorer in recipe.scorers:
            name = score_input(scorer, source)
            inputs = {UNFILTERED: this["score"][name], "choice": choice}
            made[name] = this.add(copies.scores_job, inputs, name, needed=recipe.scores(source))
    return made


def _choose(this: Round, source: str) -> Artifact | None:
    recipe = this.recipe
    scorers = list(recipe.scorers) if recipe.filter.reads_scores and recipe.scores(source) else []
    inputs = {"sample": this["sample"][source]} | this.scores(scorers, [source])
    make = partial(choosing.job, scores={name: score_input(name, source) for name in scorers})
    label = None if source == "sample" else f"of {source}"
    return this.add(make, inputs, label, needed=recipe.trains_on(source))
