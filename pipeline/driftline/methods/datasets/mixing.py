"""Weighs the sources of a mix against each other, and measures what share each one has."""

from collections.abc import Mapping
from pathlib import Path

import polars as pl

from driftline.core.records import source_of
from driftline.derive.statistics import lengths
from driftline.methods.datasets.base import Dataset, Inputs
from driftline.store.rows import scan
from driftline.training.examples import Examples

Shares = dict[str, dict[str, float]]
"""For each source: its `weight`, and its training `rows`, `tokens` and `loss_weight`."""
_CHARACTERS_IN_A_TOKEN = 4


def scales_of(
    weights: Mapping[str, float], data: Dataset, inputs: Inputs, limit: int, file: Path
) -> dict[str, float]:
    """The weights over their mean in the training split, so that the loss keeps its size.

    A step's own denominator would not do: it would cancel the weight in a step of one source.
    """
    plain = Examples(data.objective.share, limit, dict.fromkeys(weights, 1.0))
    if len(set(weights.values())) > 1:
        data.for_trainer(inputs, "train", plain, file)
        file.unlink()
    sizes = {name: counts["loss_weight"] for name, counts in plain.by_source.items()}
    if not (total := sum(weights[name] * size for name, size in sizes.items())):
        return dict(plain.scales)
    return {name: weight * sum(sizes.values()) / total for name, weight in weights.items()}


def shares_of(weights: Mapping[str, float], made: Examples) -> Shares:
    names = ("rows", "tokens", "loss_weight")
    return {
        source: {"weight": weight} | {name: made.by_source[source][name] for name in names}
        for source, weight in weights.items()
    }


def expected_shares(weights: Mapping[str, float], data: Dataset, inputs: Inputs) -> Shares:
    """The same before training: with tokens guessed from characters, and no row too long."""
    records = data.records(inputs).join(scan("tasks", inputs).filter(split="train"), on="task_id")
    if "reason" in records.collect_schema():
        records = records.filter(pl.col("reason").is_null())
    unit, sizes = lengths(scan("turns", inputs))
    size_of = dict(sizes.select("trajectory_id", "length").iter_rows())
    made = Examples(data.objective.share, None)
    for record in records.select(*data.sides, pl.col("^weight$")).collect().iter_rows(named=True):
        size = sum(size_of[record[side]] for side in data.sides)
        tokens = size if unit == "tokens" else -(-size // _CHARACTERS_IN_A_TOKEN)
        source = source_of(record[data.sides[0]])
        weight = weights[source] * record.get("weight", 1.0) * made.share(1.0, tokens)
        made.by_source[source].update(rows=len(data.sides), tokens=tokens, loss_weight=weight)
    return shares_of(weights, made)
