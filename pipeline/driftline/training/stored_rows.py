"""Reading the rows to train on out of stored samples, with the reference's values."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa

from driftline.core.records import Piece
from driftline.store.artifacts import Artifact, shards_of
from driftline.store.rows import TrajectoryIndex, read_rows
from driftline.training.batches import Reference
from driftline.training.examples import StoredRow, TokenRow, as_row
from driftline.training.stored_turns import StoredTurns


def reference_table(reference: Reference) -> str:
    return "reference_token_logprobs" if reference == "tokens" else "reference_logprobs"


class StoredRows:
    """The rows of the pieces that were loaded last."""

    def __init__(self, inputs: Mapping[str, Artifact], reference: Reference) -> None:
        self._inputs, table = inputs, reference_table(reference)
        self._shards = shards_of(table, inputs.values())
        # Values for each token are as large as the ids, so only a few shards stay in memory.
        self._read = lru_cache(8 if reference == "tokens" else None)(_reference_values)

    def load(self, pieces: pl.DataFrame, turns: StoredTurns) -> None:
        """Finds each `trajectory_id` and `turn` of `pieces` among the `turns`."""
        self._turns = turns
        self._rows = dict(zip(pieces.iter_rows(), turns.find(pieces), strict=True))
        self._pieces = {row: key for key, row in self._rows.items()} if self._shards else {}

    def __getitem__(self, piece: Piece) -> StoredRow:
        return self._rows[piece.trajectory_id, piece.turn]

    def token_rows(self, rows: Sequence[StoredRow]) -> pa.StructArray:
        """An array of `TokenRow`s."""
        pieces = self._pieces
        values = [self._reference(Piece(*pieces[row])) if pieces else [] for row in rows]
        columns = *self._turns.sequences(rows), pa.array(values, pa.list_(pa.float64()))
        return pa.StructArray.from_arrays(columns, list(TokenRow.__annotations__))

    def mismatched(self, piece: Piece) -> TokenRow:
        """The row of a piece with a partner, who may be in any shard."""
        return as_row(self._trajectories.sequences(piece), self._reference(piece))

    def has_reference(self, piece: Piece) -> bool:
        return piece in self._shard_of

    def _reference(self, piece: Piece) -> list[float]:
        """A row that is too long has no reference values, and is then left out."""
        shard = self._shard_of.get(piece)
        return self._read(shard)[piece] if shard else []

    @cached_property
    def _trajectories(self) -> TrajectoryIndex:
        return TrajectoryIndex(self._inputs)

    @cached_property
    def _shard_of(self) -> dict[Piece, Path]:
        def pieces(shard: Path) -> pl.DataFrame:
            return pl.scan_parquet(shard, glob=False).drop("logprobs", "row_digest").collect()

        return {_piece(key): shard for shard in self._shards for key in pieces(shard).to_dicts()}


def _reference_values(shard: Path) -> dict[Piece, list[float]]:
    return {_piece(row): row["logprobs"] for row in read_rows(shard)}


def _piece(row: Mapping[str, Any]) -> Piece:
    return Piece._make(map(row.get, Piece._fields))
