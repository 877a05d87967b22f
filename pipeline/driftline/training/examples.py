"""The examples that a trainer gets, and the counts of those that were left out."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NotRequired, TypedDict, cast

import pyarrow as pa

from driftline.core.concurrency import batched
from driftline.core.records import TokenSequence, source_of

if TYPE_CHECKING:  # the GPU checks run without pydantic
    from driftline.store.artifacts import Draft


class TokenRow(TypedDict):
    """One trajectory: several sequences where its template rewrote history, and otherwise one."""

    ids: list[list[int]]
    turn: list[list[int]]
    """For each token, the turn in which it is trained, or 0."""
    reference: list[float]
    """The reference's log-probability of each turn or token, for the methods that need it."""


class StoredRow(NamedTuple):
    """Stands for a `TokenRow` while examples are chosen, so that its ids can stay in arrays."""

    first: int
    last: int
    """The places of its first and last trained turn, among the stored turns that are in memory."""
    is_alone: bool
    """It is one turn, with its history as the prompt."""
    length: int
    tokens: int
    """Those that are trained."""


class Example(TypedDict):
    """The rows of one term of a loss. They stay in one micro-batch."""

    rows: list[TokenRow]
    share: float
    """What the example adds to its step's denominator."""
    scale: NotRequired[float]
    """In a mix, what its loss is multiplied by."""
    weight: NotRequired[float]
    margin: NotRequired[float]
    reward: NotRequired[float]
    baseline: NotRequired[float]
    desirable: NotRequired[bool]
    mismatched: NotRequired[TokenRow | None]
    head: NotRequired[int]
    """The output head that its rows go through, if the model has several."""


_TASKS_AT_ONCE = 64
_TOKENS = pa.list_(pa.list_(pa.int32()))
_ROW = pa.struct({"ids": _TOKENS, "turn": _TOKENS, "reference": pa.list_(pa.float64())})
_EXAMPLE = pa.struct(
    {
        "rows": pa.list_(_ROW),
        **dict.fromkeys(("share", "scale", "weight", "margin", "reward", "baseline"), pa.float64()),
        "desirable": pa.bool_(),
        "mismatched": _ROW,
        "head": pa.int32(),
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


def size(row: TokenRow | StoredRow) -> tuple[int, int]:
    """Its `length` and its `trained_tokens`."""
    if isinstance(row, StoredRow):
        return row.length, row.tokens
    return length(row), trained_tokens(row)


@dataclass
class Examples:
    """Makes examples, and counts the rows that are kept and those that are left out."""

    share: Callable[[float, int], float]
    """From an example's weight and tokens, what it adds to its step's denominator."""
    max_length: int | None
    scales: Mapping[str, float] = field(default_factory=dict)
    """In a mix, each source's `scale`."""
    by_source: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    """In a mix, each source's `rows`, trained `tokens` and `loss_weight`."""
    counts: Counter[str] = field(default_factory=Counter)
    dropped: dict[str, str] = field(default_factory=dict)
    """The reason for each trajectory that is not trained on."""
    kept: dict[str, None] = field(default_factory=dict)
    """The trained trajectories. A dict, since Python's collector would keep scanning a set."""
    longest: int = 0

    def add(
        self, rows: Mapping[str, TokenRow | StoredRow], unit: str = "", **values: Any
    ) -> Example | None:
        """An example of rows by trajectory id. If one is too long, None, and a `unit` is lost."""
        if not self.fits(rows):
            self.counts.update([f"{unit}_too_long"] if unit else [])
            return None
        tokens = 0
        for name, row in rows.items():
            self.kept[name] = None
            self.dropped.pop(name, None)
            longest, trained = size(row)
            self.longest, tokens = max(self.longest, longest), tokens + trained
        self.counts["rows"] += len(rows)
        self.counts["trained_tokens"] += tokens
        share = self.share(values.get("weight", 1.0), tokens)
        if self.scales:
            source = source_of(next(iter(rows)))
            values["scale"] = self.scales[source]
            weight = values["scale"] * values.get("weight", 1.0) * self.share(1.0, tokens)
            self.by_source[source].update(rows=len(rows), tokens=tokens, loss_weight=weight)
        return cast(Example, {"rows": list(rows.values()), "share": share, **values})

    def leave_out(self, name: str, reason: str) -> None:
        """Lists a trajectory as dropped, unless a turn of it is trained or it is listed already."""
        if name not in self.kept:
            self.dropped.setdefault(name, reason)

    def fits(self, rows: Mapping[str, TokenRow | StoredRow]) -> bool:
        all_fit = True
        for name, row in rows.items():
            longest, _ = size(row)
            if not longest or (self.max_length and longest > self.max_length):
                all_fit = False
                if name not in self.kept:
                    self.dropped[name] = "too_long" if longest else "template_refuses"
        return all_fit


def warn_of_long_rows(draft: "Draft") -> None:
    names = ("dropped_too_long", "turns_too_long", "labels_too_long")
    if count := max(draft.counts.get(name, 0) for name in names):
        draft.warn(f"Left out {count} row(s) that are longer than train.max_length or the context.")


def as_dataset(tasks: Iterable[Iterable[Example | None]], file: Path) -> Any:
    """One item for each task, so that a task's examples stay in one step and share its prompt.

    Items stream to an Arrow file that is then mapped, so memory does not grow with the data.
    """
    return dataset_of((pa.RecordBatch.from_pylist(some, _ITEM) for some in _items(tasks)), file)


def dataset_of(batches: Iterable[pa.RecordBatch], file: Path) -> Any:
    """Like `as_dataset`, from what `stored_items` gives."""
    import datasets

    file.parent.mkdir(parents=True, exist_ok=True)
    with pa.ipc.new_stream(str(file), _ITEM) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return datasets.Dataset.from_file(str(file))


def stored_items(
    tasks: Iterable[Iterable[Example | None]], token_rows: Callable[[list[StoredRow]], pa.Array]
) -> Iterator[pa.RecordBatch]:
    """The items of examples whose `rows` are stored ones, which `token_rows` fills in."""
    others = pa.struct([one for one in _EXAMPLE if one.name != "rows"])
    for items in _items(tasks):
        groups = [item["examples"] for item in items]
        examples = [example for group in groups for example in group]
        filled = token_rows(cast(list[StoredRow], rows_of(examples)))
        rows = _grouped(filled, (example["rows"] for example in examples))
        columns = [rows, *pa.array(examples, others).flatten()]
        whole = pa.StructArray.from_arrays(columns, type=_EXAMPLE)
        yield pa.record_batch([_grouped(whole, groups)], _ITEM)


def _items(tasks: Iterable[Iterable[Example | None]]) -> Iterator[list[dict[str, list[Example]]]]:
    items = ({"examples": kept} for task in tasks if (kept := list(filter(None, task))))
    return batched(items, _TASKS_AT_ONCE)


def _grouped(values: pa.Array, groups: Iterable[Sequence[object]]) -> pa.ListArray:
    return pa.ListArray.from_arrays([0, *accumulate(map(len, groups))], values)
