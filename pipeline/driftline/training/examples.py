"""From trajectories to the examples that each method trains on."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

import pyarrow as pa

from driftline.core.concurrency import batched
from driftline.core.hashing import uniform_from
from driftline.core.records import TokenSequence, Trajectory, replay, token_sequences

if TYPE_CHECKING:  # the GPU checks run without pydantic
    from driftline.store.artifacts import Draft


class TokenRow(TypedDict):
    """One trajectory: several sequences where its template rewrote history, and otherwise one."""

    ids: list[list[int]]
    turn: list[list[int]]
    """For each token, the turn in which it is trained, or 0."""
    reference: list[float]
    """Each turn's log-probability under the reference, for the methods that have one."""


class Example(TypedDict):
    """The rows of one term of a loss. They stay in one micro-batch."""

    rows: list[TokenRow]
    share: float
    """What it adds to its step's denominator."""
    weight: NotRequired[float]
    margin: NotRequired[float]
    desirable: NotRequired[bool]
    mismatched: NotRequired[TokenRow | None]


_TASKS_AT_ONCE = 64
_TOKENS = pa.list_(pa.list_(pa.int32()))
_ROW = pa.struct({"ids": _TOKENS, "turn": _TOKENS, "reference": pa.list_(pa.float64())})
_EXAMPLE = pa.struct(
    {
        "rows": pa.list_(_ROW),
        "share": pa.float64(),
        "weight": pa.float64(),
        "margin": pa.float64(),
        "desirable": pa.bool_(),
        "mismatched": _ROW,
    }
)
_ITEM = pa.schema({"examples": pa.list_(_EXAMPLE)})


def as_row(sequences: Sequence[TokenSequence], reference: Sequence[float] = ()) -> TokenRow:
    return TokenRow(
        ids=[sequence.ids for sequence in sequences],
        turn=[sequence.turn for sequence in sequences],
        reference=list(reference),
    )


def length(row: TokenRow) -> int:
    return max(map(len, row["ids"]))


def trained_tokens(row: TokenRow) -> int:
    return sum(len(turn) - turn.count(0) for turn in row["turn"])


def denominator_share(weight: float, self_normalised: bool) -> float:
    """DRIFT divides a step by its rows, or by the sum of their weights."""
    return weight if self_normalised else 1.0


def thinned_weight(trajectory_id: str, weight: float, threshold: float, seed: int) -> float:
    """Keeps a row lighter than `threshold` with probability weight / threshold, at `threshold`.

    Otherwise it gives 0. The expected weight, and so the expected gradient, is unchanged.
    """
    if weight >= threshold:
        return weight
    return threshold if uniform_from("thin", seed, trajectory_id) < weight / threshold else 0.0


@dataclass
class Examples:
    """Makes examples and keeps their accounts. Each method gives None for one that is too long."""

    max_length: int | None
    counts: Counter[str] = field(default_factory=Counter)
    dropped: dict[str, str] = field(default_factory=dict)
    """The reason for each trajectory that is not trained on."""
    kept: dict[str, None] = field(default_factory=dict)
    """The others, each once. Python's collector would walk a set of them again and again."""
    longest: int = 0

    def weighted(
        self, trajectory: Trajectory, weight: float, thinned: float, self_normalised: bool
    ) -> Example | None:
        """DRIFT's: the last turn alone. A row thinned to 0 still counts in the denominator."""
        sequence, last = replay(trajectory.turns), len(trajectory.turns)
        row = as_row([TokenSequence(sequence.ids, [t * (t == last) for t in sequence.turn])])
        if not self._fits({trajectory.trajectory_id: row}):
            return None
        share = denominator_share(weight, self_normalised)
        if thinned == 0:
            self.dropped[trajectory.trajectory_id] = "thinned"
            return Example(rows=[], share=share)
        return self._count(
            Example(rows=[row], share=share, weight=thinned), trajectory.trajectory_id
        )

    def weighted_turn(self, name: str, row: TokenRow, weight: float) -> Example | None:
        if not self._fits({name: row}):
            self.counts["turns_too_long"] += 1
            return None
        return self._count(Example(rows=[row], share=1, weight=weight), name)

    def imitated(self, trajectory: Trajectory) -> Example | None:
        row = as_row(token_sequences(trajectory.turns))
        if not self._fits({trajectory.trajectory_id: row}):
            return None
        return self._count(Example(rows=[row], share=trained_tokens(row)), trajectory.trajectory_id)

    def paired(self, rows: dict[str, TokenRow], margin: float = 1.0) -> Example | None:
        """`rows` holds the chosen and then the rejected side, by trajectory id."""
        if not self._fits(rows):
            self.counts["pairs_too_long"] += 1
            return None
        self.counts["pairs"] += 1
        return self._count(Example(rows=list(rows.values()), share=1, margin=margin), *rows)

    def labelled(
        self, name: str, row: TokenRow, desirable: bool, mismatched: TokenRow | None
    ) -> Example | None:
        if not self._fits({name: row}):
            self.counts["labels_too_long"] += 1
            return None
        self.counts["desirable" if desirable else "undesirable"] += 1
        self.counts["without_mismatch"] += mismatched is None
        example = Example(rows=[row], share=1, desirable=desirable, mismatched=mismatched)
        return self._count(example, name)

    def leave_out(self, name: str, reason: str) -> None:
        """Unless another of its turns is trained on, or it has a reason already."""
        if name not in self.kept:
            self.dropped.setdefault(name, reason)

    def _fits(self, rows: dict[str, TokenRow]) -> bool:
        limit = self.max_length
        unfit = {name: "too_long" for name, row in rows.items() if limit and length(row) > limit}
        unfit |= {name: "template_refuses" for name, row in rows.items() if not length(row)}
        self.dropped |= {name: why for name, why in unfit.items() if name not in self.kept}
        return not unfit

    def _count(self, example: Example, *names: str) -> Example:
        for name in names:
            self.kept[name] = None
            self.dropped.pop(name, None)
        for row in example["rows"]:
            self.longest = max(self.longest, length(row))
            self.counts.update(rows=1, trained_tokens=trained_tokens(row))
        return example


def warn_of_long_rows(draft: "Draft") -> None:
    names = ("dropped_too_long", "turns_too_long", "labels_too_long")
    if count := max(draft.counts.get(name, 0) for name in names):
        draft.warn(f"Left out {count} row(s) that are longer than train.max_length or the context.")


def as_dataset(tasks: Iterable[Iterable[Example | None]], file: Path) -> Any:
    """One item for each task, so that a task's examples stay in one step and share its prompt.

    Items stream to an Arrow file that is then mapped, so memory does not grow with the data.
    """
    import datasets

    file.parent.mkdir(parents=True, exist_ok=True)
    with pa.ipc.new_stream(str(file), _ITEM) as writer:
        items = ({"examples": kept} for task in tasks if (kept := list(filter(None, task))))
        for some in batched(items, _TASKS_AT_ONCE):
            writer.write_batch(pa.RecordBatch.from_pylist(some, _ITEM))
    return datasets.Dataset.from_file(str(file))
