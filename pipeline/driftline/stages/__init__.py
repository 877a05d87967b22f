"""One module for each stage. Each turns a `Context` into a job."""

from collections.abc import Mapping
from dataclasses import dataclass

from driftline.core.records import Task
from driftline.models.policy import Policy
from driftline.recipe.sections import Recipe
from driftline.rollouts.collection import in_sampling_order
from driftline.store.artifacts import Artifact
from driftline.store.jobs import Store
from driftline.store.rows import read_tasks


@dataclass(frozen=True)
class Context:
    """All that a job is made from."""

    recipe: Recipe
    store: Store
    round: int
    inputs: Mapping[str, Artifact]
    """The `tasks`, and the other artifacts that it reads."""
    given_policy: Policy | None = None

    @property
    def policy(self) -> Policy:
        assert self.given_policy, "this job was planned without one"
        return self.given_policy

    @property
    def inputs_and_policy(self) -> dict[str, Artifact]:
        """The inputs of a job that runs the policy, whose weights may be an artifact too."""
        return {**self.inputs, **self.policy.inputs}

    def tasks_of_the_round(self) -> list[Task]:
        """Its training tasks and all validation tasks, in sampling order.

        Any that were derived from the round before come on top.
        """
        tasks = self.inputs["tasks"]
        training = in_sampling_order(read_tasks(tasks, "train"))
        chosen = self.recipe.rounds.tasks_of(self.round, training)
        chosen += read_tasks(derived) if (derived := self.inputs.get("derived tasks")) else []
        return in_sampling_order([*chosen, *read_tasks(tasks, "validation")])
