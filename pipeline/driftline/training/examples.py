"""The examples that a trainer gets, and the counts of those that were left out."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict, cast

import pyarrow as pa

from driftline.core.concurrency import batched
from driftline.core.records import TokenSequence

if TYPE_CHECKING:  # the GPU checks run without pydantic
    from driftline.store.artifacts import Draft


class TokenRow(TypedDict):
    """One trajectory: several sequences where its template rewrote history, and otherwise one."""

    ids: list[list[int]]
    turn: list[list[int]]
    """For each token, the turn in which it is trained, or 0."""
    reference: list[float]
    """The reference's log-probability of each turn or token, for the methods that need it."""


class Example(TypedDict):
    """The rows of one term of a loss. They stay in one micro-batch."""

    rows: list[TokenRow]
    share: float
    """What the example adds to its step's denominator."""
    weight: NotRequired[float]
    margin: NotRequired[float]
    reward: NotRequired[float]
    baseline: NotRequired[float]
    desirable: NotRequired[bool]
    mismatched: NotRequired[TokenRow | None]


_TASKS_AT_ONCE = 64
_TOKENS = pa.list_(pa.list_(pa.int32()))
_ROW = pa.struct({"ids": _TOKENS, "turn": _TOKENS, "reference": pa.list_(pa.float64())})
_EXAMPLE = pa.struct(
    {
        "rows": pa.list_(_ROW),
        **dict.fromkeys(("share", "weight", "margin", "reward", "baseline"), pa.float64()),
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


def rows_of(examples: Iterable[Example]) -> list[TokenRow]:
    return [row for example in examples for row in example["rows"]]


def length(row: TokenRow) -> int:
    return max(map(len, row["ids"]))


def trained_tokens(row: TokenRow) -> int:
    return sum(len(turn) - turn.count(0) for turn in row["turn"])


@dataclass
class Examples:
    """Makes examples, and counts the rows that are kept and those that are left out."""

    share: Callable[[float, int], float]
    """From an example's weight and tokens, what it adds to its step's denominator."""
    max_length: int | None
    counts: Counter[str] = field(default_factory=Counter)
    dropped: dict[str, str] = field(default_factory=dict)
    """The reason for each trajectory that is not trained on."""
    kept: dict[str, None] = field(default_factory=dict)
    """The trained trajectories. A dict, since Python's collector would keep scanning a set."""
    longest: int = 0

    def add(self, rows: dict[str, TokenRow], unit: str = "", **values: Any) -> Example | None:
        """An example of rows by trajectory id. If one is too long, None, and a `unit` is lost."""
        if not self.fits(rows):
            self.counts.update([f"{unit}_too_long"] if unit else [])
            return None
        for name, row in rows.items():
            self.kept[name] = None
            self.dropped.pop(name, None)
            self.longest = max(self.longest, length(row))
        tokens = sum(map(trained_tokens, rows.values()))
        self.counts.update(rows=len(rows), trained_tokens=tokens)
        values = {"share": self.share(values.get("weight", 1.0), tokens)} | values
        return cast(Example, {"rows": list(rows.values()), **values})

    def leave_out(self, name: str, reason: str) -> None:
        """Lists a trajectory as dropped, unless a turn of it is trained or it is listed already."""
        if name not in self.kept:
            self.dropped.setdefault(name, reason)

    def fits(self, rows: dict[str, TokenRow]) -> bool:
        limit = self.max_length
        unfit = {name: "too_long" for name, row in rows.items() if limit and length(row) > limit}
        unfit |= {name: "template_refuses" for name, row in rows.items() if not length(row)}
        self.dropped |= {name: why for name, why in unfit.items() if name not in self.kept}
        return not unfit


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
