"""From weighted trajectories to the rows that are trained on."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from driftline.hashing import uniform_from
from driftline.records import Trajectory, replay

_TOKENS, _REALS = pa.list_(pa.list_(pa.int32())), pa.list_(pa.float64())
_ITEM = pa.schema({"ids": _TOKENS, "turn": _TOKENS, "weights": _REALS, "all_weights": _REALS})


def thinned_weight(trajectory_id: str, weight: float, threshold: float, seed: int) -> float:
    """Keeps a row lighter than `threshold` with probability weight / threshold, at `threshold`.

    Otherwise it gives 0. The expected weight, and so the expected gradient, is unchanged.
    """
    if weight >= threshold:
        return weight
    return threshold if uniform_from("thin", seed, trajectory_id) < weight / threshold else 0.0


@dataclass
class Examples:
    """Builds one data set item for each task, so that a task's rows stay in one step."""

    weights: Mapping[str, float]
    thinning: float
    max_length: int | None
    seed: int
    counts: Counter[str] = field(default_factory=Counter)
    dropped: dict[str, str] = field(default_factory=dict)
    """The reason for each trajectory that has a weight and is not trained on."""
    longest: int = 0

    def items(self, groups: Iterable[list[Trajectory]]) -> Iterator[dict[str, Any]]:
        for group in groups:
            # `all_weights` includes the thinned rows, which still count in a step's denominator.
            item: dict[str, list[Any]] = {"ids": [], "turn": [], "weights": [], "all_weights": []}
            for trajectory in group:
                if trajectory.trajectory_id in self.weights:
                    self._add(item, trajectory)
            if item["all_weights"]:
                yield item

    def _add(self, item: dict[str, list[Any]], trajectory: Trajectory) -> None:
        name, sequence = trajectory.trajectory_id, replay(trajectory.turns)
        if self.max_length is not None and len(sequence.ids) > self.max_length:
            self.dropped[name] = "too_long"
            return
        item["all_weights"].append(self.weights[name])
        weight = thinned_weight(name, self.weights[name], self.thinning, self.seed)
        if weight == 0:
            self.dropped[name] = "thinned"
            return
        item["ids"].append(sequence.ids)
        item["turn"].append(sequence.turn)
        item["weights"].append(weight)
        self.longest = max(self.longest, len(sequence.ids))
        self.counts.update(rows=1, trained_tokens=len(trajectory.turns[-1].token_ids))


def as_dataset(items: Iterable[dict[str, Any]], file: Path) -> Any:
    """Streams items to an Arrow file and maps it, so memory does not grow with the data."""
    import datasets

    file.parent.mkdir(parents=True, exist_ok=True)
    with pa.ipc.new_stream(str(file), _ITEM) as writer:
        for item in items:
            writer.write_batch(pa.RecordBatch.from_pylist([item], schema=_ITEM))
    return datasets.Dataset.from_file(str(file))
