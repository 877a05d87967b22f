"""Lists the artifacts that a recipe stands for, by asking each stage in each round."""

from importlib import import_module

from driftline.models.policy import Policy
from driftline.recipe.sections import Recipe
from driftline.stages import STAGES
from driftline.stages.shared.planning import Round, Step
from driftline.store.artifacts import Artifact
from driftline.store.jobs import Store


def steps_after_tasks(
    recipe: Recipe, store: Store, tasks: Artifact | None, start: Policy | None
) -> list[Step]:
    """In running order, as the store stands now. `start` is None until it is known."""
    stages, count = list(STAGES.values())[1:], recipe.rounds.count
    if recipe.dataset.is_online:  # its rounds are inside the train stage
        stages, count = [STAGES["train"], STAGES["evaluate"]], 1
    steps: list[Step] = []
    policy, before = start, None
    for number in range(1, count + 1):
        this = Round(recipe, store, tasks, start, policy, number, number == count, before, steps)
        for this.stage in stages:
            module = import_module(f"driftline.stages.{this.stage.name}")
            this.outputs[this.stage.name] = module.plan(this)
        model = this.outputs["train"]["train"]
        policy, before = policy.trained_in(model) if policy and model else None, this
    return steps
