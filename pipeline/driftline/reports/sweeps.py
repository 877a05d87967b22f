"""The results of `driftline sweep`: their table, and the note from which a report shows them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from driftline.core.errors import DriftlineError, one_line
from driftline.core.tables import Table, aligned, as_written, number, percent
from driftline.store.files import write_text
from driftline.store.manifests import FORMAT_VERSION, read_versioned
from driftline.store.releases import as_name


@dataclass(frozen=True)
class SweepResult:
    """One point of the grid, on the validation tasks. Its figures are None if a run failed."""

    settings: dict[str, Any]
    seeds: int
    mean: float | None = None
    low: float | None = None
    high: float | None = None
    by_seed: list[float] = field(default_factory=list)
    holdout: dict[str, Any] | None = None
    """The same four figures on the holdout, if they were asked for."""
    error: str | None = None

    @property
    def label(self) -> str:
        written = (f"{key}={as_written(value)}" for key, value in self.settings.items())
        return " ".join(written) or "the recipe"

    def as_row(self) -> dict[str, Any]:
        usual = ("settings", "seeds", "mean", "low", "high")
        further = (name for name in ("holdout", "error") if getattr(self, name))
        return {name: getattr(self, name) for name in (*usual, *further)}


@dataclass(frozen=True)
class Sweep:
    results: list[SweepResult]
    """The best first."""
    is_graded: bool
    tasks: Mapping[str, int]
    """The number of tasks in each split that was played."""
    reference: Mapping[str, float | None]
    """The starting model's figure on each. None if the grid has several starting models."""

    def __str__(self) -> str:
        table = self.table()
        failures = [f"\n{one.label} failed: {one.error}" for one in self.results if one.error]
        return "\n".join([self.title, aligned([table.header, *table.rows]), *failures])

    @property
    def title(self) -> str:
        seeds = self.results[0].seeds
        return (
            f"{'Score' if self.is_graded else 'Success'} on {self.tasks['validation']:,} "
            "validation tasks, best first. The 95% intervals cover the choice of tasks"
            + (f" and of {seeds} seeds." if seeds > 1 else ", but with one seed, not its luck.")
        )

    def table(self) -> Table:
        header = ["settings"]
        for split, count in self.tasks.items():
            header += [f"{split} ({count:,})", "interval", "by seed"]
        first = [cell for one in self.reference.values() for cell in (self._text(one), "", "")]
        rows = [["reference", *first]]
        for one in self.results:
            splits = {"validation": vars(one), "holdout": one.holdout}
            rows.append([one.label, *(c for s in self.tasks for c in self._cells(splits[s]))])
        return Table(header, rows, range(1, len(header)))

    def save(self, store: Path, recipe_name: str) -> None:
        stored = {"format_version": FORMAT_VERSION, **asdict(self)}
        write_text(_note(store, recipe_name), json.dumps(stored, indent=1, default=str))

    @classmethod
    def latest(cls, store: Path, recipe_name: str) -> "Sweep | None":
        if not (note := _note(store, recipe_name)).exists():
            return None
        try:
            stored = read_versioned(note.read_bytes(), note)
            results = [SweepResult(**one) for one in stored["results"]]
            return cls(results, stored["is_graded"], stored["tasks"], stored["reference"])
        except (ValueError, KeyError, TypeError) as error:
            raise DriftlineError(
                f"{note} is damaged ({one_line(error)}). Delete it, or run the sweep again."
            ) from error

    def _cells(self, figures: Mapping[str, Any] | None) -> Sequence[str]:
        if not figures or figures["mean"] is None:
            return "failed", "", ""
        mean, low, high = (self._text(figures[name]) for name in ("mean", "low", "high"))
        return mean, f"{low} to {high}", " ".join(map(self._text, figures["by_seed"]))

    def _text(self, value: float | None) -> str:
        return number(value) if self.is_graded and value is not None else percent(value)


def _note(store: Path, recipe_name: str) -> Path:
    return store / "sweeps" / f"{as_name(recipe_name)}.json"
