"""What an import tells the user: its counts, by source too, and all that it had to decide."""

import os
from collections import Counter
from collections.abc import Iterator

import polars as pl

from driftline.sources.imports import Imported
from driftline.sources.log_tasks import reworded_tasks
from driftline.sources.mix import demonstration_sources
from driftline.stages.shared.gold import Unreadable, report_skipped
from driftline.store.artifacts import Draft

_GIVEN = {"rewards": "reward", "pairs": "rejected_id", "labels": "label"}
_COUNTS = [
    pl.len().alias("logs"),
    *(pl.col(column).count().alias(name) for name, column in _GIVEN.items()),
]
_FILES_NAMED = 5
_TRUST = "To go by the ids alone, set trajectories.known_by=task_id."


def account(
    imported: Imported, prefixes: list[str], moved: int, unreadable: Unreadable, draft: Draft
) -> None:
    """Writes the counts, the warnings and the `dropped` table."""
    logs, validators = imported.index.logs, imported.validators
    total = logs.select(_COUNTS).row(0, named=True)
    draft.counts["logs"] = total["logs"]
    draft.counts |= {f"given_{name}": total[name] for name in _GIVEN}
    draft.counts["given_answers"] = len(answered := imported.index.tasks["answered"])
    draft.counts["given_answers"] -= answered.null_count
    if prefixes != [""]:
        found = logs.group_by("source").agg(*_COUNTS, answers=pl.col("answer").count())
        rows = found.sort("source").drop("source").to_dicts()
        draft.details["sources"] = {p[:-1]: row for p, row in zip(prefixes, rows, strict=True)}
    for warning in (*_of_rows(imported), *_of_tasks(logs, moved), *_of_files(imported)):
        draft.warn(warning)
    for name in demonstration_sources(draft.details):
        draft.warn(
            f"The source {name} has no reward, label or answer, so its logs all count as successes."
        )
    skipped = [row for one in validators for row in one.report(draft)]
    draft.write_dropped(
        "tasks", skipped + report_skipped(draft, unreadable, imported.index.left_out)
    )
    draft.count_dropped()


def _of_rows(imported: Imported) -> Iterator[str]:
    if equal := sum(summary.equal_pairs for summary in imported.summaries):
        yield f"{equal} given pair(s) have equal sides. They are kept, and teach nothing."
    counts, firsts = Counter[str](), dict[str, str]()
    for note, (count, place) in (n for one in imported.summaries for n in one.notes.items()):
        counts[note] += count
        firsts.setdefault(note, place.rpartition("/")[2])
    yield from (f"In {n:,} row(s), {note} The first: {firsts[note]}." for note, n in counts.items())


def _of_tasks(logs: pl.DataFrame, moved: int) -> Iterator[str]:
    if len(reused := logs["given_id"].drop_nulls().unique(maintain_order=True)):
        yield (
            f"{len(reused):,} task id(s), such as '{reused[0]}', are used for unlike prompts, so "
            f"each prompt is a task of its own. {_TRUST}"
        )
    if reworded := reworded_tasks(logs):
        yield (
            f"{reworded:,} task(s) have logs that open in different words, as with a simulated "
            'user. If their ids are merely reused, set trajectories.task_id to "".'
        )
    if moved:
        yield f"{moved:,} task(s) moved to another split, so that no prompt is in two. {_TRUST}"


def _of_files(imported: Imported) -> Iterator[str]:
    """Names the files of one source that a method would pass over, or that gave no log at all."""
    by_file = imported.index.logs.group_by("source", "file").agg(_COUNTS)
    found = by_file.rows_by_key(["source", "file"], named=True, unique=True)
    for source in range(len(imported.validators)):
        own = (one.files for one in imported.summaries if one.source == source)
        hashes = {name: hashed for some in own for name, hashed in some.items()}
        # Without the folders that they share, since a release's card shows these warnings.
        shared = os.path.commonpath(list(map(os.path.dirname, hashes)) or [""])
        files = {
            name.removeprefix(shared).lstrip("/"): found.get((source, hashed), {})
            for name, hashed in hashes.items()
        }
        if empty := [name for name, counts in files.items() if not counts]:
            yield f"No row of {_listed(empty)} could be read."
        for thing in _GIVEN:
            lacking = {n: c["logs"] for n, c in files.items() if c and not c[thing]}
            if lacking and len(lacking) + len(empty) < len(files):
                yield (
                    f"Unlike the source's other files, {_listed(list(lacking))} give(s) no "
                    f"{thing}, so a method that goes by {thing} leaves out "
                    f"{sum(lacking.values()):,} log(s). To train on both kinds, list them in "
                    "trajectories.mix."
                )


def _listed(names: list[str]) -> str:
    more = len(names) - _FILES_NAMED
    return ", ".join(names[:_FILES_NAMED]) + (f" and {more} more" if more > 0 else "")
