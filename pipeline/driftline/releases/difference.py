"""`driftline diff`: the settings, results and rows that differ between two releases."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from driftline.core.tables import aligned, as_written, flattened, printable
from driftline.reports.provenance import evaluation_text, repeats_rows
from driftline.store.artifacts import Artifact
from driftline.store.lineage import Lineage, inputs_in
from driftline.store.releases import is_model
from driftline.store.rows import has_table, scan
from driftline.store.schemas import SCHEMAS

_ROW_KEYS = {
    "tasks": ["task_id"],
    "trajectories": ["trajectory_id"],
    "turns": ["trajectory_id", "turn"],
    "scores": ["trajectory_id", "turn", "scorer"],
    "weights": ["trajectory_id"],
    "advantages": ["trajectory_id", "turn"],
    "pairs": ["chosen_id", "rejected_id", "turn", "objective"],
    "labels": ["trajectory_id", "turn"],
    "groups": ["trajectory_id"],
}
_BOOKKEEPING = ("group_digest", "scored_digest")
_WIDEST = 100

Changes = dict[str, tuple[Any, Any]]


@dataclass(frozen=True)
class Difference:
    first: str
    second: str
    settings: Changes
    """Each setting that differs, with its old and its new value."""
    figures: Changes
    rows: dict[str, dict[str, int]]
    """By table, how many rows are `added`, `removed`, `changed` and the `same`."""

    def __str__(self) -> str:
        blocks = [f"From {self.first} to {self.second}"]
        for title, changes in (("Settings", self.settings), ("Figures", self.figures)):
            lines = (f"\n  {name}: {_short(a)} -> {_short(b)}" for name, (a, b) in changes.items())
            blocks.append(f"{title}{''.join(lines) or ': the same'}")
        rows = [[name, *(f"{n:,}" for n in counts.values())] for name, counts in self.rows.items()]
        header = ["Rows", "added", "removed", "changed", "same"]
        blocks.append(aligned([header, *rows]) if rows else "Rows: not in this store")
        return printable("\n\n".join(blocks))


def difference(first: Artifact, second: Artifact, store: Path) -> Difference:
    old_settings, old_figures = _settings_and_figures(first)
    new_settings, new_figures = _settings_and_figures(second)
    before, after = _row_sources(first, store), _row_sources(second, store)
    rows = {
        table: _row_changes(table, before, after)
        for table in _ROW_KEYS
        if before and after and (has_table(table, before) or has_table(table, after))
    }
    settings, figures = _changes(old_settings, new_settings), _changes(old_figures, new_figures)
    return Difference(first.manifest.key, second.manifest.key, settings, figures, rows)


def _settings_and_figures(release: Artifact) -> tuple[dict[str, Any], dict[str, Any]]:
    """A release's settings and results, each keyed by the label of its step."""
    own = release.manifest
    settings: dict[str, Any] = {name: own.spec.get(name) for name in ("kind", "license")}
    figures: dict[str, Any] = {"weights": own.spec.get("weights")}
    lineage = Lineage.within(release)
    for numbered, step in lineage.inputs(own).items():
        label = numbered.removeprefix("round 1, ")  # as a recipe of one round has it
        settings[label] = {k: v for k, v in step.spec.items() if k not in ("version", "options")}
        if step.stage == "evaluate":
            settings[label]["terms"] = evaluation_text(step, lineage)
        counts = {name: count for name, count in step.counts.items() if name != "tasks_reused"}
        figures[label] = counts | (step.details if step.stage in ("weigh", "evaluate") else {})
    return settings, figures


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Changes:
    before, after = dict(flattened(old)), dict(flattened(new))
    pairs = {name: (before.get(name), after.get(name)) for name in before | after}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _row_sources(release: Artifact, store: Path) -> dict[str, Artifact]:
    """The artifacts with a release's rows: a model's inputs, if the store has them all."""
    found = inputs_in(store, release.manifest) if is_model(release) else [release]
    if is_model(release) and len(found) < len(release.manifest.inputs):
        return {}
    sources = {a.manifest.name: a for a in found if not repeats_rows(a.manifest)}
    for source in sources.values():
        source.require_intact(quick=True)
    return sources


def _row_hashes(table: str, sources: Mapping[str, Artifact]) -> pl.DataFrame:
    empty = pl.DataFrame(SCHEMAS[table].empty_table()).lazy()
    rows = scan(table, sources) if has_table(table, sources) else empty
    content = pl.struct(pl.exclude(*_BOOKKEEPING)).struct.json_encode().hash()
    return rows.select(*_ROW_KEYS[table], content=content).collect()


def _row_changes(
    table: str, before: Mapping[str, Artifact], after: Mapping[str, Artifact]
) -> dict[str, int]:
    old, new = _row_hashes(table, before), _row_hashes(table, after)
    both = old.join(new, on=_ROW_KEYS[table], nulls_equal=True)
    same = int((both["content"] == both["content_right"]).sum())
    return {
        "added": new.height - both.height,
        "removed": old.height - both.height,
        "changed": both.height - same,
        "same": same,
    }


def _short(value: Any) -> str:
    if value is None:
        return "-"
    text = f"{value:.4g}" if isinstance(value, float) else as_written(value)
    return (text if len(text) <= _WIDEST else f"{text[:_WIDEST]}...").replace("\n", "\\n")
