"""What every kind of data set has in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

import polars as pl
import pyarrow as pa

from driftline.core.records import Piece, Split, Trajectory
from driftline.derive.pairs import PairSpec
from driftline.methods.rewrites import Rewriter
from driftline.rollouts.dialogue import RolloutSpec
from driftline.store.artifacts import Artifact, shards_of
from driftline.store.rows import has_table, scan
from driftline.store.spans import in_spans
from driftline.training.examples import Example, Examples, dataset_of, stored_items
from driftline.training.objective import Objective
from driftline.training.settings import TrainSpec
from driftline.training.stored_rows import StoredRows
from driftline.training.stored_turns import StoredTurns

Inputs = Mapping[str, Artifact]
Record = dict[str, Any]
"""A row of a data set's `records`, with the `split` of its task."""
Made = Iterable[Example | None]
"""Their `rows` are still `StoredRow`s. None stands for an example that was left out."""
A = TypeVar("A")


@dataclass(frozen=True)
class Setup:
    """What a data set is told of its recipe."""

    method: str
    """The method's name, for messages."""
    seed: int
    sample: RolloutSpec
    pair: PairSpec
    train: TrainSpec
    rounds: int
    scorer: str
    """The one that decides success."""
    passing: float
    is_graded: bool
    """Whether rewards can differ among failures."""
    is_imported: bool
    is_branched: bool
    has_demonstrations: bool
    has_pilot: bool
    objectives: Sequence[str] = ()
    """The scorers that pairs are made from, where there are several."""
    rewrite: Rewriter | None = None

    @property
    def how_to_vary_rewards(self) -> str:
        if self.is_imported:
            return "Give the attempts at one task the same task_id, or train with mkto or sft."
        return "Raise sample.per_task or sample.temperature, or choose harder tasks."


@dataclass(frozen=True)
class Dataset(ABC):
    """A kind of training data, in one recipe."""

    name: ClassVar[str]
    """What its rows are called in a release, and in the reference stage."""
    table: ClassVar[str]
    """The table that an export writes."""
    made_by: ClassVar[str]
    """The artifact that the train stage reads its rows from."""
    columns: ClassVar[tuple[str, ...]] = ()
    """What a batch has for each example, beside log-probabilities."""
    sides: ClassVar[tuple[str, ...]] = ("trajectory_id",)
    """The columns of `records` that name an example's trajectories."""
    needs_plain_samples: ClassVar[bool] = False
    assuming_plain_samples: ClassVar[str] = "The method's formulas"
    """What it is that needs them, for warnings."""
    keeps_ties: ClassVar[bool] = False
    """It pairs branches, also where their rewards are equal."""
    is_online: ClassVar[bool] = False
    """Training samples it as it goes, so no stage comes before."""
    pair_rule: ClassVar[str | None] = None
    """The default of `pair.rule`."""

    objective: Objective
    setup: Setup

    @property
    def needs(self) -> set[str]:
        """The artifacts that must be made, among those that not every recipe needs."""
        return {self.made_by}

    @property
    def rewriter(self) -> Rewriter | None:
        """What changes its trajectories before they are trained on, if anything."""
        return None

    def heads(self, inputs: Inputs) -> dict[str, float]:
        """If examples have a `head`: each one's name, and its share in the saved model's."""
        return {}

    def inputs(self, samples: Mapping[str, A], derived: Mapping[str, A]) -> dict[str, A]:
        """Those of a round's artifacts that its examples are read from."""
        return {"sample": samples["sample"], self.made_by: derived[self.made_by]}

    def reference_parts(self) -> dict[str, "Dataset"]:
        """The data sets whose `pieces` the reference must score, each in an artifact of its own."""
        return {self.name: self} if self.objective.needs_reference else {}

    def records(self, inputs: Inputs) -> pl.LazyFrame:
        """A row for each example: its `task_id`, its `sides`, and `turn` if one is trained."""
        return scan(self.table, inputs)

    def pieces(self, inputs: Inputs) -> pl.LazyFrame:
        """All that carries loss, in the columns of a `Piece`. A null `turn` means every turn."""
        ids = pl.concat_list(self.sides).alias("trajectory_id")
        return self.records(inputs).select(ids, pl.col("^turn$")).explode("trajectory_id")

    @abstractmethod
    def examples(self, task: Sequence[Record], rows: StoredRows, made: Examples) -> Made:
        """From the records of one task."""

    def problems(self) -> Iterator[str]:
        """Why the recipe is not valid."""
        return iter(())

    def check_sampling(self) -> None:  # noqa: B027
        """Warns of a sample that will not suit it, or raises BadInputError."""

    def why_no_signal(self, inputs: Inputs) -> str | None:
        """Why training would teach nothing, if so."""
        return None

    def warnings(self, inputs: Inputs) -> Iterator[str]:
        """What in the data would spoil the training, without showing in its loss."""
        return iter(())

    def examples_per_task(self, made: Examples, tasks: int) -> float:
        """What `train.batch_size` is divided by, to give the tasks in a step."""
        return made.counts["rows"] / len(self.sides) / tasks

    def for_trainer(self, inputs: Inputs, split: Split, made: Examples, file: Path) -> Any:
        """A split's examples, as `as_dataset` gives them, while `made` keeps their accounts."""
        return dataset_of(self._items(inputs, split, made), file)

    def by_task(self, inputs: Inputs, split: Split, made: Examples) -> Iterator[list[Example]]:
        """The same as Python objects: the examples of each task that has any."""
        for batch in self._items(inputs, split, made):
            for task in batch["examples"].to_pylist():
                given = ({k: v for k, v in one.items() if v is not None} for one in task)
                yield cast(list[Example], list(given))

    def held_out(self, inputs: Inputs) -> int:
        """How many trajectories, as logs can have, belong to held-out tasks."""
        records = self._records_of(_as_trained(inputs), "holdout")
        return len({name for side in self.sides for name in records[side]})

    def trained_turns(self, inputs: Inputs, trajectory: Trajectory) -> list[int]:
        """Those that carry loss if it is trained on, as far as the finished stages tell."""
        if has_table(self.table, inputs):
            pieces = self.pieces(inputs).select("trajectory_id", pl.col("^turn$"))
            if all(first.get("turn") for first in pieces.head(1).collect().to_dicts()):
                own = pieces.filter(trajectory_id=trajectory.trajectory_id)
                return own.collect()["turn"].to_list()
        return [turn.turn for turn in trajectory.turns]

    def _items(self, inputs: Inputs, split: Split, made: Examples) -> Iterator[pa.RecordBatch]:
        inputs = _as_trained(inputs)
        rows = StoredRows(inputs, self.objective.needs_reference)
        shards = shards_of("turns", inputs.values())
        spans = in_spans(self._records_of(inputs, split), self.sides, shards, StoredTurns.read)
        for records, turns in spans:
            turn = pl.col("turn") if "turn" in records.columns else None
            pieces = (records.select(trajectory_id=side, turn=turn) for side in self.sides)
            rows.load(pl.concat(pieces), turns)
            by_task = groupby(records.iter_rows(named=True), itemgetter("task_id"))
            tasks = (self.examples(list(task), rows, made) for _, task in by_task)
            yield from stored_items(tasks, rows.token_rows)

    def _records_of(self, inputs: Inputs, split: Split) -> pl.DataFrame:
        # In the order of the sample, so that each of its shards is read once.
        tasks = scan("trajectories", inputs).select("task_id").unique(maintain_order=True)
        return (
            tasks.join(scan("tasks", inputs), on="task_id", maintain_order="left")
            .filter(pl.col("split") == split)
            .select("task_id", "split")
            .join(self.records(inputs), on="task_id", maintain_order="left_right")
            .collect()
        )


class _Rewritten(Artifact):
    """Offers the rewrite stage's tables under the names of a sample's."""

    def shards(self, table: str) -> list[Path]:
        return super().shards(f"rewritten_{table}")


def _as_trained(inputs: Inputs) -> Inputs:
    """A train job's inputs, in which any rewritten trajectories have replaced the samples."""
    if (rewrite := inputs.get("rewrite")) is None:
        return inputs
    others = {name: one for name, one in inputs.items() if not one.shards("trajectories")}
    return others | {"rewrite": _Rewritten(rewrite.path, rewrite.manifest)}


def score_input(scorer: str, sample: str) -> str:
    """The name of a score artifact among a job's inputs. Keys depend on it."""
    return f"score {scorer} of {sample}"


def piece_of(record: Record, side: str = "trajectory_id") -> Piece:
    return Piece(record[side], record.get("turn"))
