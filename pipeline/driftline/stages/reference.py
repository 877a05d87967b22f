"""The reference stage: the starting policy's log-probability of each turn that will be trained.

Nothing here depends on beta, gamma or the method, and training then holds only one model.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal

import polars as pl
import pyarrow.parquet as pq

from driftline.core import progress
from driftline.core.hashing import digest
from driftline.core.records import Piece
from driftline.models.chat import Chat
from driftline.stages import Context
from driftline.store.artifacts import Artifact, Draft, Rows, shard_path
from driftline.store.jobs import Job
from driftline.store.reuse import Reusable
from driftline.store.rows import TrajectoryIndex, scan
from driftline.training.examples import TokenRow, as_row, length

Part = Literal["pairs", "labels", "mismatches"]
_ROWS_PER_SHARD = 256


def job(context: Context, part: Part) -> Job:
    """Its inputs are the samples, and the pairs or labels that say which rows are wanted."""
    settings, policy, inputs = context.recipe.train, context.policy, context.inputs
    # Rounding must match training's. With LoRA the frozen weights are in its precision too.
    frozen = settings.lora is not None and settings.precision != "float32"
    scoring: dict[str, Any] = {
        "policy": policy.identity(),
        "precision": settings.precision,
        "frozen": frozen,
    }
    if settings.scoring_temperature != 1:
        scoring["temperature"] = settings.scoring_temperature

    def build(draft: Draft) -> None:
        from driftline.training.model import RowModel, uses_bf16
        from driftline.training.reference import turn_logprobs

        model = cache(lambda: RowModel.load(policy, settings))  # not at all if every row is known
        bf16 = draft.details["bf16"] = uses_bf16(settings)
        numerics: bool | str = bf16
        if bf16 and frozen:
            numerics = draft.details["rounding"] = "stochastic"
        context_limit = Chat.load(policy).context_limit
        limit = min(settings.max_length or context_limit, context_limit)
        wanted, trajectories = _wanted(part, inputs), TrajectoryIndex(inputs)
        earlier = Reusable(draft.relatives, "reference_logprobs", "row_digest", _read_values)
        with progress.bar(f"reference {part}", len(wanted), "row") as bar:
            for index, start in enumerate(range(0, len(wanted), _ROWS_PER_SHARD)):
                keys = wanted[start : start + _ROWS_PER_SHARD]
                if not draft.has_shard(index, "reference_logprobs"):
                    rows = {key: as_row(trajectories.sequences(key)) for key in keys}
                    rows = {key: row for key, row in rows.items() if 0 < length(row) <= limit}
                    values = _values(
                        rows, numerics, earlier, lambda new: turn_logprobs(model(), new)
                    )
                    draft.write_shard(index, {"reference_logprobs": list(values)})
                bar.update(len(keys))
        shards = shard_path(draft.path, "reference_logprobs", 0).parent.glob("*.parquet")
        stored = sum(pq.read_metadata(shard).num_rows for shard in shards)
        draft.counts |= {"rows": stored, "too_long": len(wanted) - stored}

    spec = scoring | {"part": part, "max_length": settings.max_length}
    family = digest(scoring)
    return Job("reference", 1, spec, build, context.inputs_and_policy, family, holds_model=True)


def _wanted(part: Part, inputs: Mapping[str, Artifact]) -> list[Piece]:
    if part == "mismatches":
        rows = scan("labels", inputs).select(Piece._fields).drop_nulls("partner_id")
    else:
        names = ("chosen_id", "rejected_id") if part == "pairs" else ("trajectory_id",)
        rows = scan(part, inputs).select(pl.concat_list(names).alias("id"), "turn").explode("id")
    return [Piece(*row) for row in rows.unique(maintain_order=True).collect().iter_rows()]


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
    rows: Rows = pq.ParquetFile(shard).read().to_pylist()
    return {row["row_digest"]: row["logprobs"] for row in rows}
