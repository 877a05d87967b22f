"""Data sets whose rows have a weight: whole trajectories, or single turns."""

from collections.abc import Sequence

import polars as pl

from driftline.core import progress
from driftline.core.hashing import uniform_from
from driftline.environments.calling import ToolEnvironment
from driftline.methods.datasets.base import Dataset, Inputs, Made, Record, piece_of
from driftline.store.rows import scan
from driftline.training.examples import Example, Examples, size
from driftline.training.stored_rows import StoredRows


def last_turns(trajectories: pl.LazyFrame) -> pl.LazyFrame:
    """DRIFT's rule: only a trajectory's last turn is trained."""
    return trajectories.select("trajectory_id", turn="n_turns")


class WeightedTrajectories(Dataset):
    """Each trajectory's last turn, with the importance `weight` of the weigh stage."""

    name, table, made_by, columns = "weights", "trajectories", "weigh", ("weight",)
    needs_plain_samples, assuming_plain_samples = True, "DRIFT's weights"

    def pieces(self, inputs: Inputs) -> pl.LazyFrame:
        return last_turns(scan("trajectories", inputs))

    def records(self, inputs: Inputs) -> pl.LazyFrame:
        weights = scan("weights", inputs)
        return weights.join(self.pieces(inputs), on="trajectory_id", maintain_order="left")

    def training_weight(self, trajectory_id: str, weight: float) -> float:
        return self.objective.reweigh(weight, uniform_from("thin", self.setup.seed, trajectory_id))

    def examples(self, task: Sequence[Record], rows: StoredRows, made: Examples) -> Made:
        for record in task:
            name, weight = record["trajectory_id"], record["weight"]
            kept = self.training_weight(name, weight) if record["split"] == "train" else weight
            row = rows[piece_of(record)]
            _, tokens = size(row)
            share = made.share(weight, tokens)
            if kept:
                yield made.add({name: row}, weight=kept, share=share)
            elif made.fits({name: row}):
                made.dropped[name] = "thinned"
                yield Example(rows=[], share=share)  # it still counts in its step's denominator

    def examples_per_task(self, made: Examples, tasks: int) -> float:
        """They are counted before thinning."""
        if self.setup.is_imported or self.setup.has_pilot:
            return (made.counts["rows"] + len(made.dropped)) / tasks
        return self.setup.sample.per_task

    def check_sampling(self) -> None:
        sample = self.setup.sample
        if sample.per_task == 1:
            progress.warn(
                "With sample.per_task at 1 every weight is 1. Sample several for each task."
            )
        if sample.environment.without_feedback():
            progress.warn(
                "DRIFT trains each last turn with the hints before it, and so aims at a policy "
                "that gets hints. Set evaluate.budgets to see how it does without."
            )
        if isinstance(sample.environment, ToolEnvironment):
            progress.warn(
                "DRIFT trains only the final answer and never a call, so the model may stop "
                "calling its tools. The methods mdpo, dmpo and on_policy_sft train the calls too."
            )

    def why_no_signal(self, inputs: Inputs) -> str | None:
        weighing = inputs["weigh"].manifest.details
        if not weighing["scored"]:
            return "every score failed. The `detail` column of `scores` says why."
        if not weighing["successes"] and not self.setup.is_graded:
            return (
                f"none of the {weighing['scored']} training trajectories is a success, so DRIFT "
                "would imitate wrong answers. Check tasks.answer, raise sample.max_tokens or "
                "sample.per_task, or choose a stronger policy.model."
            )
        if not weighing["tasks_with_unequal_returns"]:
            fix = self.setup.how_to_vary_rewards
            return f"the returns are equal within every task, so every weight is 1. {fix}"
        return None


class WeightedTurns(Dataset):
    """Single turns, each with the `weight` that the credit stage derives from its advantage."""

    name, table, made_by, columns = "advantages", "advantages", "credit", ("weight",)

    def pieces(self, inputs: Inputs) -> pl.LazyFrame:
        return self.records(inputs).drop_nulls("weight").select("trajectory_id", "turn")

    def examples(self, task: Sequence[Record], rows: StoredRows, made: Examples) -> Made:
        for record in task:
            name = record["trajectory_id"]
            if record["reason"]:
                made.leave_out(name, record["reason"])
            else:
                row = {name: rows[piece_of(record)]}
                yield made.add(row, "turns", weight=record["weight"])

    def why_no_signal(self, inputs: Inputs) -> str | None:
        if inputs["credit"].manifest.details["turns_with_an_advantage"]:
            return None
        return (
            "no training turn has an advantage other than 0. Raise sample.per_task, or choose "
            "tasks that are solved some of the time."
        )
