"""The reference stage: the starting policy's log-probability of all that will be trained.

Nothing here depends on beta, gamma or the method, and training then holds only one model.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from driftline.core import progress
from driftline.core.concurrency import batched
from driftline.core.hashing import digest
from driftline.core.records import Piece
from driftline.methods.datasets.base import Dataset
from driftline.stages.shared.planning import Context, Planned, Round
from driftline.store.artifacts import Draft, shards_in
from driftline.store.jobs import Job
from driftline.store.reuse import Reusable
from driftline.store.rows import TrajectoryIndex, read_rows
from driftline.training.examples import TokenRow, as_row, length
from driftline.training.stored_rows import reference_table

_ROWS_PER_SHARD = 256


def plan(this: Round) -> Planned:
    return {
        f"reference of {part}": this.add(
            partial(job, part=part, data=data),
            data.inputs(this["tokenize"], this.inputs),
            part,
            policy=this.policy,
        )
        for part, data in this.recipe.dataset.reference_parts().items()
    }


def job(context: Context, part: str, data: Dataset) -> Job:
    """Scores the trajectories or turns that `data` trains on, and has the same inputs as `data`."""
    settings, policy, inputs = context.recipe.train, context.policy, context.inputs
    # Rounding must match training's. With LoRA the frozen weights are in its precision too.
    frozen = settings.lora is not None and settings.precision != "float32"
    scoring: dict[str, Any] = {
        "policy": policy.identity(),
        "precision": settings.precision,
        "frozen": frozen,
    }
    temperature, needed = settings.method.scoring_temperature, settings.method.needs_reference
    table, by_token = reference_table(needed), needed == "tokens"
    if temperature != 1:
        scoring["temperature"] = temperature
    if settings.lora and settings.lora.quantize:
        scoring["quantize"] = settings.lora.quantize
    if by_token:
        scoring["by_token"] = True

    def build(draft: Draft) -> None:
        from driftline.training.loading import uses_bf16
        from driftline.training.model import RowModel, reference_logprobs

        model = cache(partial(RowModel.load, policy, settings, temperature))

        def compute(rows: list[TokenRow]) -> list[list[float]]:
            return reference_logprobs(model(), rows, by_token=by_token)  # no load if all are known

        bf16 = draft.details["bf16"] = uses_bf16(settings)
        numerics: bool | str = bf16
        if bf16 and frozen:
            numerics = draft.details["rounding"] = "stochastic"
        limit = context.longest_row
        pieces = data.pieces(inputs).unique(maintain_order=True).collect()
        wanted = [Piece(**row) for row in pieces.iter_rows(named=True)]
        trajectories = TrajectoryIndex(inputs)
        earlier = Reusable(draft.relatives, table, "row_digest", _read_values)
        with progress.bar(f"reference {part}", len(wanted), "row") as bar:
            for index, keys in enumerate(batched(wanted, _ROWS_PER_SHARD)):
                if not draft.has_shard(index, table):
                    rows = {key: as_row(trajectories.sequences(key)) for key in keys}
                    rows = {key: row for key, row in rows.items() if 0 < length(row) <= limit}
                    values = _values(rows, numerics, earlier, compute)
                    draft.write_shard(index, {table: list(values)})
                bar.update(len(keys))
        shards = shards_in(draft.path, table)
        stored = sum(pq.read_metadata(shard).num_rows for shard in shards)
        draft.counts |= {"rows": stored, "too_long": len(wanted) - stored}

    spec = scoring | {"part": part, "max_length": settings.max_length}
    return Job("reference", 1, spec, build, context.inputs_and_policy, scoring, holds_model=True)


def _values(
    rows: Mapping[Piece, TokenRow],
    numerics: bool | str,
    earlier: Reusable[list[float]],
    compute: Callable[[list[TokenRow]], list[list[float]]],
) -> Iterator[dict[str, Any]]:
    # The digest covers the mask as well as the ids, so a changed mask finds no old value.
    digests = {key: digest(row["ids"], row["turn"], numerics) for key, row in rows.items()}
    values = {name: earlier.get(name) for name in digests.values()}
    if new := {digests[key]: row for key, row in rows.items() if values[digests[key]] is None}:
        values |= zip(new, compute(list(new.values())), strict=True)
    for piece, row_digest in digests.items():
        yield piece._asdict() | {"logprobs": values[row_digest], "row_digest": row_digest}


def _read_values(shard: Path) -> dict[str, list[float]]:
    return {row["row_digest"]: row["logprobs"] for row in read_rows(shard)}
