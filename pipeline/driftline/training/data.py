"""Reading a method's examples out of the artifacts that it trains on."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import Any

import polars as pl

from driftline.core.records import Piece, Split
from driftline.derive.outcomes import not_imitated, outcomes
from driftline.store.artifacts import Artifact
from driftline.store.batches import in_batches
from driftline.store.rows import TrajectoryIndex, scan
from driftline.training.examples import Example, Examples, TokenRow, as_row, thinned_weight
from driftline.training.settings import TrainSpec

_Records = Iterable[dict[str, Any]]
_Made = Iterable[Example | None]


@dataclass
class TrainingData:
    spec: TrainSpec
    seed: int
    inputs: Mapping[str, Artifact]
    passing: float
    """The score from which SFT takes a trajectory."""

    def by_task(self, split: Split, examples: Examples) -> Iterator[_Made]:
        records, make = self._records(split)
        for _, task in groupby(records.iter_rows(named=True), itemgetter("task_id")):
            yield make(task, examples)

    def held_out(self) -> int:
        """The trajectories, as logs can have, that belong to held-out tasks."""
        records, _ = self._records("holdout")
        names = ("chosen_id", "rejected_id") if self.spec.uses_pairs else ("trajectory_id",)
        return len({one for name in names for one in records[name]})

    def _records(self, split: Split) -> tuple[pl.DataFrame, Callable[[_Records, Examples], _Made]]:
        table, make = {
            "drift": (self._weights, self._weighted),
            "sft": (self._selection, self._imitated),
            "mdpo": (self._pairs, self._paired),
            "dmpo": (self._pairs, self._paired),
            "refuel": (self._pairs, self._paired),
            "awr": (self._advantages, self._weighted_turns),
            "rise": (self._advantages, self._weighted_turns),
            "mkto": (self._labels, self._labelled),
        }[self.spec.method]
        # In the order of the sample, so that each of its shards is read once.
        tasks = scan("trajectories", self.inputs).select("task_id").unique(maintain_order=True)
        records = (
            tasks.join(scan("tasks", self.inputs), on="task_id", maintain_order="left")
            .filter(pl.col("split") == split)
            .select("task_id", "split")
            .join(table(), on="task_id", maintain_order="left_right")
        )
        return records.collect(), make

    def _weights(self) -> pl.LazyFrame:
        return scan("weights", self.inputs)

    def _advantages(self) -> pl.LazyFrame:
        return scan("advantages", self.inputs)

    def _pairs(self) -> pl.LazyFrame:
        return scan("pairs", self.inputs)

    def _labels(self) -> pl.LazyFrame:
        return scan("labels", self.inputs)

    def _selection(self) -> pl.LazyFrame:
        if "demonstrations" in self.inputs:  # trained on as they were given
            return scan("trajectories", self.inputs).select("task_id", "trajectory_id", reason=None)
        return self._outcomes.lazy().select(
            "task_id", "trajectory_id", reason=not_imitated(self.passing)
        )

    def _weighted(self, records: _Records, examples: Examples) -> _Made:
        for record in records:
            name, weight = record["trajectory_id"], record["weight"]
            threshold = self.spec.thinning if record["split"] == "train" else 0.0
            thinned = thinned_weight(name, weight, threshold, self.seed)
            trajectory = self._trajectories[name]
            yield examples.weighted(trajectory, weight, thinned, self.spec.self_normalised)

    def _weighted_turns(self, records: _Records, examples: Examples) -> _Made:
        for record in records:
            name = record["trajectory_id"]
            if record["reason"]:
                examples.leave_out(name, record["reason"])
            else:
                row = as_row(self._trajectories.sequences(Piece(name, record["turn"])))
                yield examples.weighted_turn(name, row, record["weight"])

    def _imitated(self, records: _Records, examples: Examples) -> _Made:
        for record in records:
            if record["reason"]:
                examples.dropped[record["trajectory_id"]] = record["reason"]
            else:
                yield examples.imitated(self._trajectories[record["trajectory_id"]])

    def _paired(self, records: _Records, examples: Examples) -> _Made:
        pairs = [((r["chosen_id"], r["rejected_id"]), r["turn"], r["margin"]) for r in records]
        made = [
            examples.paired({name: self._row(Piece(name, turn)) for name in names}, margin)
            for names, turn, margin in pairs
        ]
        for name in (name for names, *_ in pairs for name in names):
            examples.leave_out(name, "other_side_too_long")
        return made

    def _labelled(self, records: _Records, examples: Examples) -> _Made:
        for record in records:
            name, mismatch = record["trajectory_id"], Piece._make(map(record.get, Piece._fields))
            has_one = mismatch.partner_id and mismatch in self._reference  # unless too long
            mismatched = self._row(mismatch) if has_one else None
            row = self._row(Piece(name, record["turn"]))
            yield examples.labelled(name, row, record["desirable"], mismatched)

    def _row(self, piece: Piece) -> TokenRow:
        """Only a row over `max_length`, which is then dropped, has no reference values."""
        return as_row(self._trajectories.sequences(piece), self._reference.get(piece, ()))

    @cached_property
    def _outcomes(self) -> pl.DataFrame:
        return in_batches(outcomes, self.inputs)

    @cached_property
    def _trajectories(self) -> TrajectoryIndex:
        return TrajectoryIndex(self.inputs)

    @cached_property
    def _reference(self) -> dict[Piece, list[float]]:
        rows = scan("reference_logprobs", self.inputs).select(*Piece._fields, "logprobs").collect()
        return {Piece(*key): values for *key, values in rows.iter_rows()}
