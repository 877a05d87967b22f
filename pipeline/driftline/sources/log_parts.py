"""Keeps the logs that were read from one part of a source on disk, until all can be sorted.

A part has two files: its logs' texts, one after another, and an index with a short row for each
log. The index is written last, and a killed import keeps each part that has one.
"""

import json
import os
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, groupby
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from driftline.core.errors import BadInputError
from driftline.core.hashing import file_digest
from driftline.sources.formats.opentelemetry import spans_in
from driftline.sources.log_columns import LogsSpec
from driftline.sources.log_rows import LogReader, Texts
from driftline.sources.rows import Row, validate_row
from driftline.store.artifacts import PARQUET, is_whole_shard
from driftline.store.files import atomic_write

_INDEX = pa.schema(
    {
        "task_id": pa.string(),
        "row_id": pa.string(),
        "is_id_derived": pa.bool_(),
        "suffix": pa.string(),
        "is_first_of_row": pa.bool_(),
        "answer": pa.string(),
        "prompt": pa.uint64(),
        "is_conversation": pa.bool_(),
        "source": pa.int16(),
        "file": pa.uint32(),
        "reward": pa.float64(),
        "label": pa.bool_(),
        "part": pa.int32(),
        "start": pa.int64(),
        "size": pa.int64(),
    }
)


Location = tuple[int, int, int]
"""Where a log's texts are kept: the part, and their start and size in its file."""


class Origin(NamedTuple):
    """The source that a part is read from."""

    number: int
    prefix: str
    """What its ids start with."""
    spec: LogsSpec


@dataclass
class PartSummary:
    source: int = 0
    good_rows: int = 0
    bad_rows: list[tuple[str, str]] = field(default_factory=list)
    """The place and the error message of each. Without `skip_bad_rows`, the first ends the part."""
    equal_pairs: int = 0
    notes: dict[str, tuple[int, str]] = field(default_factory=dict)
    """For each of the rows' notes, how many have it, and the place of the first."""
    files: dict[str, int] = field(default_factory=dict)
    """The files that its rows are from, and the hash by which the index knows each."""
    texts_digest: str = ""


@dataclass(frozen=True)
class Parts:
    folder: Path

    def index_file(self, part: int) -> Path:
        return self.folder / f"{part:06d}.parquet"

    def _texts_file(self, part: int) -> str:
        """Not a Path, which takes longer to make than a log takes to read."""
        return f"{self.folder}/{part:06d}.texts"

    def save(self, part: int, origin: Origin, rows: Iterable[Row]) -> PartSummary:
        source, prefix, spec = origin
        reader, summary, entries, start = LogReader(spec), PartSummary(source), [], 0
        texts_file = Path(self._texts_file(part))
        with texts_file.open("wb", buffering=2**20) as stream:
            for row in chain.from_iterable(map(spans_in, rows)):
                if (name := row.file) not in summary.files:
                    summary.files[name] = zlib.crc32(name.encode(errors="backslashreplace"))
                try:
                    validate_row(row)
                    read = reader.read(row)
                except BadInputError as error:
                    summary.bad_rows.append((row.place, str(error)))
                    if spec.skip_bad_rows:
                        continue
                    break
                summary.good_rows += 1
                summary.equal_pairs += read.has_equal_sides
                for note in dict.fromkeys(row.notes):
                    count, place = summary.notes.get(note, (0, row.place))
                    summary.notes[note] = count + 1, place
                ids, first = (
                    (prefix + read.task_id, prefix + read.row_id, read.is_id_derived),
                    start,
                )
                kind = read.answer, read.prompt, read.is_conversation, source, summary.files[name]
                for suffix, reward, label, texts in read.logs:
                    about = suffix, start == first, *kind, reward, label
                    entries.append((*ids, *about, part, start, len(texts)))
                    start += stream.write(texts)
        # The digest shows whether the texts outlived a crash, so they need not be synced.
        summary.texts_digest = file_digest(texts_file)
        columns = list(zip(*entries, strict=True)) or [()] * len(_INDEX)
        schema = _INDEX.with_metadata({"summary": json.dumps(vars(summary))})
        with atomic_write(self.index_file(part)) as aside:
            pq.write_table(pa.table(columns, schema=schema), aside, **PARQUET)
        return summary

    def kept(self, part: int) -> PartSummary | None:
        """The summary of a part that an earlier run saved, unless it is damaged."""
        index_file, texts_file = self.index_file(part), Path(self._texts_file(part))
        if not (is_whole_shard(index_file) and texts_file.exists()):
            return None
        summary = PartSummary(**json.loads(pq.read_schema(index_file).metadata[b"summary"]))
        return summary if summary.texts_digest == file_digest(texts_file) else None

    def texts(self, locations: Iterable[Location]) -> Iterator[Texts]:
        for part, some in groupby(locations, lambda location: location[0]):
            descriptor = os.open(self._texts_file(part), os.O_RDONLY)
            try:
                for _, start, size in some:
                    yield Texts.unpacked(os.pread(descriptor, size, start))
            finally:
                os.close(descriptor)
