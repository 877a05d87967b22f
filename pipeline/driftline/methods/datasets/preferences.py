"""Data sets of the pair stage: preference pairs, and rows that are labelled good or bad."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import polars as pl

from driftline.core.errors import BadInputError
from driftline.core.records import Piece
from driftline.methods.datasets.base import A, Dataset, Inputs, Made, Record, piece_of
from driftline.training.examples import Examples
from driftline.training.stored_rows import StoredRows


class Preferences(Dataset):
    """Its rows may also come from the round before's model, or from an expert."""

    def inputs(self, samples: Mapping[str, A], derived: Mapping[str, A]) -> dict[str, A]:
        return {**samples, self.made_by: derived[self.made_by]}

    def check_sampling(self) -> None:
        setup = self.setup
        is_single = setup.sample.per_task == 1 and not setup.is_branched
        are_alike = is_single or not setup.sample.temperature
        if are_alike and "pair" in self.needs and setup.pair.rule != "expert":
            raise BadInputError(
                f"The method {setup.method} pairs a task's rollouts, so it needs several that "
                "differ. Set sample.per_task above 1 and sample.temperature above 0, or "
                "pair.rule=expert."
            )


class Pairs(Preferences):
    """A better and a worse trajectory of one task, or two turns after one history."""

    name, table, made_by = "pairs", "pairs", "pair"
    columns: ClassVar[tuple[str, ...]] = ("margin", "desirable")
    sides = ("chosen_id", "rejected_id")

    @property
    def needs(self) -> set[str]:
        return {"pair", "credit"} if self.setup.pair.reads_advantages else {"pair"}

    def warnings(self, inputs: Inputs) -> Iterator[str]:
        pairs = self.records(inputs)
        if "objective" not in pairs.collect_schema() or self.heads(inputs):
            return
        opposed = pairs.join(pairs, left_on=self.sides, right_on=self.sides[::-1], how="semi")
        if count := opposed.select(pl.len()).collect().item():
            yield (
                f"{count:,} pairs are ranked the other way round by another objective, and under "
                f"{self.setup.method} they cancel. Train with mah_dpo, or pair by one reward."
            )

    def examples(self, task: Sequence[Record], rows: StoredRows, made: Examples) -> Made:
        for pair in task:
            sides = {pair[side]: rows[piece_of(pair, side)] for side in self.sides}
            wins = pair["margin"] > 0 or not self.keeps_ties
            values = {name: pair[name] for name in ("margin", "weight", "head") if name in pair}
            if example := made.add(sides, "pairs", desirable=wins, **values):
                made.counts["pairs"] += 1
                yield example
        for name in (pair[side] for pair in task for side in self.sides):
            made.leave_out(name, "other_side_too_long")


class BranchPairs(Pairs):
    """The turns at which two branches part, also where their rewards are equal."""

    keeps_ties = True

    def problems(self) -> Iterator[str]:
        pair = self.setup.pair
        if not self.setup.is_branched:
            yield "train.method: this pairs branches of one history. Sample with sample.branching"
        if "rule" in pair.model_fields_set and pair.rule not in (
            "branches",
            "siblings",
            "halves",
            "given",
        ):
            yield (
                f"pair.rule: {self.setup.method} trains on the turn where two branches part. "
                "Choose `branches`"
            )


class Labels(Preferences):
    """Trajectories or turns, each of which is `desirable` or not."""

    name, table, made_by, columns = "labels", "labels", "labels", ("desirable",)

    @property
    def needs(self) -> set[str]:
        source = {"pairs": self._pairs.needs, "credit": {"credit"}}
        return {"labels", *source.get(self.setup.pair.labels, ())}

    def reference_parts(self) -> dict[str, Dataset]:
        # Labels from pairs reuse the artifact that the methods on pairs have paid for.
        parts = self._pairs.reference_parts() if "pair" in self.needs else super().reference_parts()
        if self.objective.has_step_baseline:
            parts["mismatches"] = _Mismatches(self.objective, self.setup)
        return parts

    def examples(self, task: Sequence[Record], rows: StoredRows, made: Examples) -> Made:
        for record in task:
            row = {record["trajectory_id"]: rows[piece_of(record)]}
            if example := made.add(row, "labels", desirable=record["desirable"]):
                mismatch = Piece._make(map(record.get, Piece._fields))
                has_one = mismatch.partner_id and rows.has_reference(mismatch)  # unless too long
                made.counts["desirable" if record["desirable"] else "undesirable"] += 1
                made.counts["without_mismatch"] += not has_one
                yield example | {"mismatched": rows.mismatched(mismatch) if has_one else None}

    @property
    def _pairs(self) -> Pairs:
        return Pairs(self.objective, self.setup)


class _Mismatches(Labels):
    """Each labelled row's prompt, followed by the replies of its partner."""

    def pieces(self, inputs: Inputs) -> pl.LazyFrame:
        return self.records(inputs).select(Piece._fields).drop_nulls("partner_id")
