"""MAH-DPO: one body, and an output head for each objective, which only its own pairs train."""

from collections.abc import Iterator

import polars as pl
from pydantic import NonNegativeFloat

from driftline.core.errors import suggest
from driftline.methods.datasets.base import Inputs
from driftline.methods.datasets.preferences import Pairs
from driftline.methods.mdpo import Mdpo
from driftline.training.batches import PairBatch, Tensor


class _ObjectivePairs(Pairs):
    columns = ("margin", "desirable", "weight")
    pair_rule = "by_objective"

    def heads(self, inputs: Inputs) -> dict[str, float]:
        names = self._counts(inputs)
        mix = {name: self._mix.get(name, 0.0) if self._mix else 1.0 for name in names}
        return {name: weight / sum(mix.values()) for name, weight in mix.items()}

    def records(self, inputs: Inputs) -> pl.LazyFrame:
        """The weights make the loss a mean over objectives, however many pairs each has."""
        counts, objective = self._counts(inputs), pl.col("objective")
        weights = {name: sum(counts.values()) / (len(counts) * n) for name, n in counts.items()}
        return (
            super()
            .records(inputs)
            .with_columns(
                head=objective.replace_strict(list(counts), range(len(counts))),
                weight=objective.replace_strict(weights),
            )
        )

    def problems(self) -> Iterator[str]:
        pair, names = self.setup.pair, self.setup.objectives
        if "rule" in pair.model_fields_set and pair.rule != self.pair_rule:
            yield "pair.rule: mah_dpo needs the pairs of each objective. Choose `by_objective`"
        if self.setup.train.lora:
            yield "train.lora: mah_dpo trains whole output heads. Remove it"
        for name in sorted(self._mix.keys() - set(names)):
            yield f"train.mix: there is no objective named '{name}'. {suggest(name, names)}"
        if self._mix and not any(self._mix.values()):
            yield "train.mix: give an objective a weight above 0"

    @property
    def _mix(self) -> dict[str, float]:
        assert isinstance(self.objective, MahDpo)
        return self.objective.mix

    @staticmethod
    def _counts(inputs: Inputs) -> dict[str, int]:
        pairs = next(one for one in inputs.values() if one.has("pairs"))
        return dict(pairs.manifest.details["pairs_by_objective"])


class MahDpo(Mdpo):
    """M-DPO through each pair's own head. The saved model's head is their `mix`."""

    dataset = _ObjectivePairs

    mix: dict[str, NonNegativeFloat] = {}

    def loss(self, batch: PairBatch) -> Tensor:
        return batch.chosen.weight * super().loss(batch)
