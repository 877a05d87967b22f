"""Data sets of the group stage: all of a task's trajectories, failures included, with no pairs."""

from collections.abc import Sequence

from driftline.core.errors import BadInputError
from driftline.methods.datasets.base import Dataset, Inputs, Made, Record, piece_of
from driftline.training.examples import Examples
from driftline.training.stored_rows import StoredRows


class Groups(Dataset):
    """Whole trajectories, each with its `reward` and the `baseline` of its task's group."""

    name, table, made_by = "groups", "groups", "group"
    columns = ("reward", "baseline", "desirable")
    needs_plain_samples, assuming_plain_samples = True, "A group's baselines"

    def examples(self, task: Sequence[Record], rows: StoredRows, made: Examples) -> Made:
        baseline = float(self.objective.group_baseline([record["reward"] for record in task]))
        for record in task:
            row = {record["trajectory_id"]: rows[piece_of(record)]}
            values = {"reward": record["reward"], "desirable": record["solved"]}
            yield made.add(row, baseline=baseline, **values)

    def check_sampling(self) -> None:
        if self.setup.sample.per_task == 1 or not self.setup.sample.temperature:
            raise BadInputError(
                f"The method {self.setup.method} compares a task's rollouts, so it needs several "
                "that differ. Set sample.per_task above 1 and sample.temperature above 0."
            )

    def why_no_signal(self, inputs: Inputs) -> str | None:
        if inputs["group"].manifest.details["tasks_with_unequal_rewards"]:
            return None
        return f"the rewards are equal within every task. {self.setup.how_to_vary_rewards}"


class Outcomes(Groups):
    """Groups that hold both successes, of reward 1, and failures, of reward 0."""
