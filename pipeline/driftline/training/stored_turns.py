"""Lays stored turns out as token sequences, in arrays and with no Python object for a token.

It gives what `token_sequences` and `turn_alone` of core/records.py give for one trajectory.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from driftline.training.examples import StoredRow

Numbers = NDArray[np.int64]

_COLUMNS = ["trajectory_id", "turn", "context_kept", "context_added", "token_ids"]


class StoredTurns:
    """Rows of the `turns` table, in which a trajectory's turns are adjacent and in order."""

    def __init__(self, turns: pl.DataFrame) -> None:
        self._names = turns["trajectory_id"]
        self._turn, self._kept = (turns[n].cast(pl.Int64).to_numpy() for n in _COLUMNS[1:3])
        lists = pl.concat([turns["context_added"], turns["token_ids"]]).rechunk().to_arrow()
        self._ids, offsets = lists.values, lists.offsets.to_numpy()
        # For each turn, two stretches of `_ids`: the context that it added, and its reply.
        self._starts, self._sizes = offsets[:-1].reshape(2, -1).T, np.diff(offsets).reshape(2, -1).T
        self._length = self._kept + self._sizes.sum(axis=1)

    @classmethod
    def read(cls, shards: Sequence[Path]) -> "StoredTurns":
        return cls(pl.scan_parquet(list(shards), glob=False).select(_COLUMNS).collect())

    def find(self, pieces: pl.DataFrame) -> list[StoredRow]:
        """The row of each `trajectory_id` and `turn`. A null turn stands for all of them."""
        numbers = {"turn": self._turn, "length": self._length, "tokens": self._sizes[:, 1]}
        turns = pl.DataFrame({"trajectory_id": self._names, **numbers}).with_row_index("first")
        alone = turns.with_columns(last="first", is_alone=True)
        whole = alone.group_by("trajectory_id").agg(
            pl.min("first"), pl.max("last", "length"), pl.sum("tokens"), is_alone=False
        )
        keys = pieces.select("trajectory_id", pl.col("turn").cast(pl.Int64))
        known = pl.concat([alone, whole], how="diagonal")
        found = keys.join(
            known, on=keys.columns, how="left", nulls_equal=True, maintain_order="left"
        )
        # A trajectory without a turn has length 0, like one that the template refuses.
        return list(map(StoredRow._make, found.select(StoredRow._fields).fill_null(0).iter_rows()))

    def sequences(self, rows: Sequence[StoredRow]) -> tuple[pa.ListArray, pa.ListArray]:
        """The `ids` and the `turn` of a `TokenRow`, for each of the rows."""
        first, last, is_alone = np.array([row[:3] for row in rows], np.int64).reshape(-1, 3).T
        # A row's trained turns share a sequence until one of them does not keep all before it.
        trained, owner = _ranges(first, last)
        begins = (trained == first[owner]) | (self._kept[trained] < self._length[trained - 1])
        heads, tails, owner = trained[begins], trained[np.roll(begins, -1)], owner[begins]

        # A sequence is made of all turns up to its tail, as far as each later one has kept them.
        parts, sequence = _ranges(tails - self._turn[tails] + 1, tails)
        is_tail = parts == tails[sequence]
        end = np.where(is_tail, self._length[parts], self._kept[np.roll(parts, -1)])
        room = np.maximum(_least_from_here(end, sequence) - self._kept[parts], 0)
        added = np.minimum(self._sizes[parts, 0], room)
        sizes = np.column_stack([added, np.minimum(self._sizes[parts, 1], room - added)]).ravel()

        number = np.where(is_alone[owner][sequence], 1, self._turn[parts])
        marks = np.column_stack([np.zeros_like(parts), number * (parts >= heads[sequence])])
        ids = pa.ListViewArray.from_arrays(self._starts[parts].ravel(), sizes, self._ids).flatten()
        turn = np.repeat(marks.ravel().astype(np.int32), sizes)
        of_sequences = np.append(0, np.cumsum(sizes)[1::2][is_tail])
        of_rows = np.searchsorted(owner, np.arange(len(rows) + 1))
        nested_ids, nested_turn = (
            pa.ListArray.from_arrays(of_rows, pa.ListArray.from_arrays(of_sequences, flat))
            for flat in (ids, turn)
        )
        return nested_ids, nested_turn


def _ranges(first: Numbers, last: Numbers) -> tuple[Numbers, Numbers]:
    """The numbers from each `first` to its `last`, and for each the range that it belongs to."""
    owner = np.repeat(np.arange(len(first)), last - first + 1)
    return np.arange(len(owner)) + (last + 1 - np.cumsum(last - first + 1))[owner], owner


def _least_from_here(values: Numbers, group: Numbers) -> Numbers:
    """The minimum of each value and the later ones of its group. Groups are in rising order."""
    lift = group * (values.max(initial=0) + 1)
    least: Numbers = np.minimum.accumulate((values + lift)[::-1])[::-1] - lift
    return least
