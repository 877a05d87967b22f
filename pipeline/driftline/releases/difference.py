"""What sets two releases apart: settings, rows and results."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from driftline.core.tables import as_written, flattened, printable
from driftline.reports.provenance import evaluation_text
from driftline.reports.summaries import aligned
from driftline.store.artifacts import Artifact
from driftline.store.lineage import Lineage, inputs_in
from driftline.store.releases import is_model
from driftline.store.rows import scan

_ROW_KEYS = {
    "tasks": ["task_id"],
    "trajectories": ["trajectory_id"],
    "turns": ["trajectory_id", "turn"],
    "scores": ["trajectory_id", "turn", "scorer"],
    "weights": ["trajectory_id"],
    "advantages": ["trajectory_id", "turn"],
    "pairs": ["chosen_id", "rejected_id", "turn"],
    "labels": ["trajectory_id", "turn"],
}
_BOOKKEEPING = ("group_digest", "scored_digest")
_WIDEST = 100

Changes = dict[str, tuple[Any, Any]]


@dataclass(frozen=True)
class Difference:
    first: str
    second: str
    settings: Changes
    """Each that differs, with its two values."""
    figures: Changes
    rows: dict[str, dict[str, int]]
    """By table: how many are `added`, `removed`, `changed` and the `same`."""

    def __str__(self) -> str:
        blocks = [f"From {self.first} to {self.second}"]
        for title, changes in (("Settings", self.settings), ("Figures", self.figures)):
            lines = (f"\n  {name}: {_short(a)} -> {_short(b)}" for name, (a, b) in changes.items())
            blocks.append(f"{title}{''.join(lines) or ': the same'}")
        rows = [
            [table, *(f"{n:,}" for n in counts.values())] for table, counts in self.rows.items()
        ]
        header = ["Rows", "added", "removed", "changed", "same"]
        blocks.append(aligned([header, *rows]) if rows else "Rows: not in this store")
        return printable("\n\n".join(blocks))


def difference(first: Artifact, second: Artifact, store: Path) -> Difference:
    (old_settings, old_figures), (new_settings, new_figures) = map(_described, (first, second))
    before, after = _holders(first, store), _holders(second, store)
    rows = {
        table: _compared(_digests(table, before), _digests(table, after), keys)
        for table, keys in _ROW_KEYS.items()
        if before and after and any(a.shards(table) for a in (*before.values(), *after.values()))
    }
    settings, figures = _changes(old_settings, new_settings), _changes(old_figures, new_figures)
    return Difference(first.manifest.key, second.manifest.key, settings, figures, rows)


def _described(release: Artifact) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its settings and its figures, by the step that they belong to."""
    own = release.manifest
    settings: dict[str, Any] = {name: own.spec.get(name) for name in ("kind", "license")}
    figures: dict[str, Any] = {"weights": own.spec.get("weights")}
    lineage = Lineage.within(release)
    for numbered, step in lineage.inputs(own).items():
        label = numbered.removeprefix("round 1, ")  # as a recipe of one round has it
        settings[label] = {
            k: value for k, value in step.spec.items() if k not in ("version", "options")
        }
        if step.stage == "evaluate":
            settings[label]["terms"] = evaluation_text(step, lineage)
        counts = {name: count for name, count in step.counts.items() if name != "tasks_reused"}
        figures[label] = counts | (step.details if step.stage in ("weigh", "evaluate") else {})
    return settings, figures


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Changes:
    before, after = dict(flattened(old)), dict(flattened(new))
    pairs = {name: (before.get(name), after.get(name)) for name in before | after}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _holders(release: Artifact, store: Path) -> dict[str, Artifact]:
    """A model's rows are in the artifacts that it was trained on, if the store has them all."""
    found = list(inputs_in(store, release.manifest)) if is_model(release) else [release]
    if is_model(release) and len(found) < len(release.manifest.inputs):
        return {}
    holders = {a.manifest.name: a for a in found if a.manifest.stage != "tokenize"}
    for holder in holders.values():
        holder.require_whole(quick=True)
    return holders


def _digests(table: str, holders: Mapping[str, Artifact]) -> pl.DataFrame | None:
    if not any(holder.shards(table) for holder in holders.values()):
        return None
    keys = _ROW_KEYS[table]
    content = pl.struct(pl.exclude(*_BOOKKEEPING)).struct.json_encode().hash()
    return scan(table, holders).select(*keys, content=content).collect()


def _compared(
    old: pl.DataFrame | None, new: pl.DataFrame | None, keys: list[str]
) -> dict[str, int]:
    before, after = (0 if side is None else side.height for side in (old, new))
    shared = same = 0
    if old is not None and new is not None:
        both = old.join(new, on=keys, nulls_equal=True)
        shared, same = both.height, int((both["content"] == both["content_right"]).sum())
    return {
        "added": after - shared,
        "removed": before - shared,
        "changed": shared - same,
        "same": same,
    }


def _short(value: Any) -> str:
    text = (
        "-" if value is None else f"{value:.4g}" if isinstance(value, float) else as_written(value)
    )
    return (text if len(text) <= _WIDEST else f"{text[:_WIDEST]}...").replace("\n", "\\n")
