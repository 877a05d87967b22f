"""Data sets that are imitated in every turn: demonstrations, and a sample's successes."""

from collections.abc import Iterator, Mapping, Sequence

import polars as pl

from driftline.core import progress
from driftline.derive.outcomes import outcomes, sft_drop_reason
from driftline.methods.datasets.base import A, Dataset, Inputs, Made, Record, piece_of, score_input
from driftline.methods.rewrites import Rewriter
from driftline.store.batches import in_batches
from driftline.store.rows import scan
from driftline.training.examples import Examples
from driftline.training.stored_rows import StoredRows


class Imitation(Dataset):
    """Whole trajectories. Those whose record has a `reason` are left out."""

    name = table = "trajectories"

    @property
    def rewriter(self) -> Rewriter | None:
        return None if self.is_online else self.setup.rewrite

    def pieces(self, inputs: Inputs) -> pl.LazyFrame:
        return scan("trajectories", inputs).select("trajectory_id")

    def examples(self, task: Sequence[Record], rows: StoredRows, made: Examples) -> Made:
        for record in task:
            if record["reason"]:
                made.leave_out(record["trajectory_id"], record["reason"])
            else:
                yield made.add({record["trajectory_id"]: rows[piece_of(record)]})


class Demonstrations(Imitation):
    """The tasks' demonstrations, or all imported logs, as they were given."""

    made_by = "demonstrations"

    def inputs(self, samples: Mapping[str, A], derived: Mapping[str, A]) -> dict[str, A]:
        return {"demonstrations": samples["sample" if self.setup.is_imported else "demonstrations"]}

    def records(self, inputs: Inputs) -> pl.LazyFrame:
        return scan("trajectories", inputs).select("task_id", "trajectory_id", reason=None)

    def problems(self) -> Iterator[str]:
        if not (self.setup.has_demonstrations or self.setup.is_imported):
            yield "train.data: this needs demonstrations. Set tasks.demonstration"


class Successes(Imitation):
    """The trajectories that pass their scorer, and in which no turn was cut off."""

    made_by = "sample"

    def inputs(self, samples: Mapping[str, A], derived: Mapping[str, A]) -> dict[str, A]:
        scores = (score_input(self.setup.scorer, source) for source in samples)
        return {**samples, **{name: derived[name] for name in scores}}

    def records(self, inputs: Inputs) -> pl.LazyFrame:
        if "rewrite" in inputs:  # which has chosen already
            return scan("trajectories", inputs).select("task_id", "trajectory_id", reason=None)
        rows = in_batches(outcomes, inputs).lazy()
        return rows.select("task_id", "trajectory_id", reason=sft_drop_reason(self.setup.passing))


class LiveSuccesses(Successes):
    """Sampled round after round from the model that is being trained, inside the train stage."""

    is_online = True
    needs_plain_samples = True

    def problems(self) -> Iterator[str]:
        method, train = self.setup.method, self.setup.train
        if train.epochs != 1 or train.max_steps or train.keep_best:
            yield (
                f"train: {method} trains once on each round and keeps the last model. Set `rounds` "
                "instead of epochs, max_steps or keep_best"
            )
        if train.launch.strategy == "fsdp":
            yield (
                f"train: {method} samples from the weights of one rank, which under fsdp holds "
                "only a part of them. Set launch.strategy to ddp, and if need be, train a `lora`"
            )

    def check_sampling(self) -> None:
        if self.setup.rounds == 1:
            progress.warn(
                f"One round of {self.setup.method} is rejection-sampling SFT. Set `rounds` higher."
            )
