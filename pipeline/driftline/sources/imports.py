"""Imports logged dialogues: reads a source in parts, on all cores, and sorts them into tasks.

A source may be larger than memory, so each part is saved as it is read. That is also what lets a
killed import go on where it was.
"""

import shutil
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, groupby, islice
from pathlib import Path

from driftline.core.errors import BadInputError
from driftline.core.hashing import digest
from driftline.core.processes import in_processes
from driftline.sources import json_rows
from driftline.sources.json_rows import JsonBlock
from driftline.sources.log_columns import LogsSpec, trusted_among
from driftline.sources.log_index import LogIndex
from driftline.sources.log_parts import Origin, Parts, PartSummary
from driftline.sources.rows import Row, RowValidator
from driftline.store.lookups import Lookups

_ROWS_PER_PART = 4096

_Item = tuple[int, Origin, JsonBlock] | PartSummary
"""A block with its number as a part, or the summary of a part that is already saved."""


@dataclass(frozen=True)
class Imported:
    index: LogIndex
    summaries: list[PartSummary]
    validators: list[RowValidator]
    """One for each source."""


def import_logs(
    entries: Mapping[str, LogsSpec], lookups: Lookups, scratch: Path, without: Collection[str] = ()
) -> Imported:
    """Reads all sources into `scratch`, except the parts that a killed run left there.

    The logs of the tasks in `without` are left out.
    """
    origins = [Origin(number, *entry) for number, entry in enumerate(entries.items())]
    # Parts are known by their numbers, so they hold only for untouched files that are cut alike.
    stamps = {prefix: [number, spec.source.stamp()] for number, prefix, spec in origins}
    folder = scratch / digest(stamps, _ROWS_PER_PART, json_rows.BLOCK_CHUNKS)
    if not folder.is_dir():
        shutil.rmtree(scratch, ignore_errors=True)
        folder.mkdir(parents=True)
    parts, summaries, good_rows = Parts(folder), [], Counter[int]()
    validators = [RowValidator("trajectories", spec.skip_bad_rows) for spec in entries.values()]
    trusted = trusted_among(spec for _, _, spec in origins)

    def finish(item: _Item) -> PartSummary:
        if isinstance(item, PartSummary):
            return item
        number, origin, block = item
        return parts.kept(number) or parts.save(number, origin, block.rows())

    with closing(in_processes(finish, _items(origins, lookups, parts))) as finished:
        for summary in finished:
            summaries.append(summary)
            good_rows[summary.source] += summary.good_rows
            validator = validators[summary.source]
            if len(summaries) == 1 or (summary.bad_rows and not validator.skips):
                # A wrong id column shows at once, and a contradiction precedes a later bad row.
                LogIndex.of(parts, len(summaries), trusted)
            for place, message in summary.bad_rows:
                validator.refuse(place, message, follows_a_good_row=good_rows[summary.source] > 0)
    for number, prefix, _ in origins:
        if not good_rows[number]:
            validators[number].refuse_all(since=0)
            name = (
                f"The source {prefix[:-1]} in trajectories.mix" if prefix else "trajectories.source"
            )
            raise BadInputError(f"{name} has no rows. Point it at a source of dialogues.")
    return Imported(LogIndex.of(parts, len(summaries), trusted, without), summaries, validators)


def _items(origins: Sequence[Origin], lookups: Lookups, parts: Parts) -> Iterator[_Item]:
    """Saves parsed rows here, since sending them to a process costs about as much as it saves."""
    pieces = ((one, part) for one in origins for part in _in_parts(_pieces(one.spec, lookups)))
    for number, (origin, part) in enumerate(pieces):
        if isinstance(part, JsonBlock):
            yield number, origin, part
        else:
            yield parts.kept(number) or parts.save(number, origin, part)
            deque(part, maxlen=0)  # passes over the rows of a part that was kept


def _pieces(spec: LogsSpec, lookups: Lookups) -> Iterator[Row | JsonBlock]:
    if spec.limit:  # a block's rows cannot be counted before they are parsed
        return islice(spec.source.rows(lookups, spec.known_columns()), spec.limit)
    return spec.source.rows_or_blocks(lookups, spec.known_columns())


def _in_parts(pieces: Iterable[Row | JsonBlock]) -> Iterator[JsonBlock | Iterator[Row]]:
    """Each block is a part, and the rows between are batched. A batch must be read to its end."""
    for _, run in groupby(pieces, type):
        for first in run:
            if isinstance(first, JsonBlock):
                yield first
            else:
                more = (row for row in islice(run, _ROWS_PER_PART - 1) if isinstance(row, Row))
                yield chain([first], more)
