"""Imports logged dialogues: reads a source in parts, on all cores, and sorts them into tasks.

A source may be larger than memory, so each part is saved as it is read. That is also what lets a
killed import go on where it was.
"""

import shutil
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, groupby, islice
from pathlib import Path

from driftline.core.errors import BadInputError
from driftline.core.hashing import digest
from driftline.core.processes import in_processes
from driftline.sources import json_rows
from driftline.sources.json_rows import JsonBlock
from driftline.sources.log_columns import LogsSpec
from driftline.sources.log_index import LogIndex
from driftline.sources.log_parts import Parts, PartSummary
from driftline.sources.rows import Row, RowValidator
from driftline.store.lookups import Lookups

_ROWS_PER_PART = 4096

_Item = tuple[int, JsonBlock] | PartSummary
"""A block with its number as a part, or the summary of a part that is already saved."""


@dataclass(frozen=True)
class Imported:
    rows: int
    equal_pairs: int
    index: LogIndex


def import_logs(
    spec: LogsSpec, lookups: Lookups, validator: RowValidator, scratch: Path
) -> Imported:
    """Reads the whole source into `scratch`, except the parts that a killed run left there."""
    # Parts are known by their numbers, so they hold only for untouched files that are cut alike.
    folder = scratch / digest(spec.source.stamp(), _ROWS_PER_PART, json_rows.BLOCK_CHUNKS)
    if not folder.is_dir():
        shutil.rmtree(scratch, ignore_errors=True)
        folder.mkdir(parents=True)
    parts = Parts(folder)

    def finish(item: _Item) -> PartSummary:
        if isinstance(item, PartSummary):
            return item
        number, block = item
        return parts.kept(number) or parts.save(number, spec, block.rows())

    count = good_rows = equal_pairs = 0
    with closing(in_processes(finish, _items(spec, lookups, parts))) as summaries:
        for count, summary in enumerate(summaries, start=1):
            good_rows += summary.good_rows
            equal_pairs += summary.equal_pairs
            if count == 1 or (summary.bad_rows and not validator.skips):
                # A wrong id column shows at once, and a contradiction precedes a later bad row.
                LogIndex.of(parts, count)
            for place, message in summary.bad_rows:
                validator.refuse(place, message, follows_a_good_row=good_rows > 0)
    if not good_rows:
        validator.refuse_all(since=0)
        raise BadInputError("trajectories.source has no rows. Point it at a source of dialogues.")
    return Imported(good_rows + len(validator.skipped), equal_pairs, LogIndex.of(parts, count))


def _items(spec: LogsSpec, lookups: Lookups, parts: Parts) -> Iterator[_Item]:
    """Saves parsed rows here, since sending them to a process costs about as much as it saves."""
    known = spec.known_columns()
    pieces = spec.source.rows_or_blocks(lookups, known)
    if spec.limit:  # a block's rows cannot be counted before they are parsed
        pieces = islice(spec.source.rows(lookups, known), spec.limit)
    for number, part in enumerate(_in_parts(pieces)):
        if isinstance(part, JsonBlock):
            yield number, part
        else:
            yield parts.kept(number) or parts.save(number, spec, part)
            deque(part, maxlen=0)  # passes over the rows of a part that was kept


def _in_parts(pieces: Iterable[Row | JsonBlock]) -> Iterator[JsonBlock | Iterator[Row]]:
    """Each block is a part, and the rows between are batched. A batch must be read to its end."""
    for _, run in groupby(pieces, type):
        for first in run:
            if isinstance(first, JsonBlock):
                yield first
            else:
                more = (row for row in islice(run, _ROWS_PER_PART - 1) if isinstance(row, Row))
                yield chain([first], more)
