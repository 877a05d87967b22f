"""Reading the rows to train on out of stored samples, with the reference's values."""

from collections.abc import Mapping
from functools import cached_property, lru_cache
from pathlib import Path

import polars as pl

from driftline.core.records import Piece
from driftline.store.artifacts import Artifact
from driftline.store.rows import TrajectoryIndex, read_rows
from driftline.training.batches import Reference
from driftline.training.examples import TokenRow, as_row


def reference_table(reference: Reference) -> str:
    return "reference_token_logprobs" if reference == "tokens" else "reference_logprobs"


class StoredRows:
    def __init__(self, inputs: Mapping[str, Artifact], reference: Reference) -> None:
        self._inputs, table = inputs, reference_table(reference)
        self._shards = [shard for artifact in inputs.values() for shard in artifact.shards(table)]
        # Values for each token are as large as the ids, so only a few shards stay in memory.
        self._read = lru_cache(8 if reference == "tokens" else None)(_reference_values)

    def __getitem__(self, piece: Piece) -> TokenRow:
        """A row that is too long has no reference values, and is then left out."""
        shard = self._shard_of.get(piece)
        reference = self._read(shard)[piece] if shard else ()
        return as_row(self._trajectories.sequences(piece), reference)

    def has_reference(self, piece: Piece) -> bool:
        return piece in self._shard_of

    @cached_property
    def _trajectories(self) -> TrajectoryIndex:
        return TrajectoryIndex(self._inputs)

    @cached_property
    def _shard_of(self) -> dict[Piece, Path]:
        def pieces(shard: Path) -> pl.DataFrame:
            return pl.scan_parquet(shard, glob=False).drop("logprobs", "row_digest").collect()

        return {Piece(**key): shard for shard in self._shards for key in pieces(shard).to_dicts()}


def _reference_values(shard: Path) -> dict[Piece, list[float]]:
    return {Piece._make(map(row.get, Piece._fields)): row["logprobs"] for row in read_rows(shard)}
