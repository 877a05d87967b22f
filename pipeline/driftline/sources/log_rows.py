"""Turns a source's row into logs as they are stored: with their ids, and their fields as JSON."""

import hashlib
import unicodedata
from typing import NamedTuple, Self

from driftline.core import exact_json
from driftline.core.hashing import digest
from driftline.core.logs import LogMessage, as_message, opening_of, role_of, turn_indices
from driftline.sources.formats import translated_row
from driftline.sources.log_columns import Columns, Layouts, LogsSpec
from driftline.sources.log_dialogues import read_dialogues
from driftline.sources.messages import read_tools
from driftline.sources.rows import BROKEN_TEXT, Row
from driftline.sources.splits import normalise_prompt
from driftline.sources.templates import as_text
from driftline.sources.unread_columns import unread_columns


class Texts(NamedTuple):
    """A log's long fields in UTF-8, which stay on disk while the logs are sorted.

    There, NUL separates them: it is in neither JSON nor a file's name, and the answer comes last.
    """

    messages: bytes
    tools: bytes
    columns: bytes
    place: bytes
    answer: bytes

    @classmethod
    def unpacked(cls, packed: bytes) -> Self:
        return cls._make(packed.split(b"\0", 4))


class ReadRow(NamedTuple):
    task_id: str
    row_id: str
    is_id_derived: bool
    answer: str
    has_equal_sides: bool
    prompt: int
    """A hash of the opening, without its system text, letter case and spacing."""
    is_conversation: bool
    """Whether the user speaks again after the first turn."""
    logs: list[tuple[str, float | None, bool | None, bytes]]
    """For each, what it adds to the row's id, its reward, its label and its packed `Texts`."""


class LogReader:
    def __init__(self, spec: LogsSpec) -> None:
        self._spec = spec
        self._layouts: Layouts = {}

    def read(self, row: Row) -> ReadRow:
        try:
            return self._read(row)
        except UnicodeEncodeError as error:  # from JSON inside a cell, which was valid as text
            raise row.error(BROKEN_TEXT) from error

    def _read(self, row: Row) -> ReadRow:
        spec = self._spec
        if not (spec.response or spec.chosen):  # which say where the replies are
            row = translated_row(row, spec.named_columns)
        columns = Columns(spec, row, self._layouts)
        found = read_dialogues(columns)
        first = next(iter(found.values()))
        row.notes += unread_columns(columns, first.columns)
        tools = read_tools(columns.value("tools"), row)
        answer = as_text(columns.value("answer")).strip()
        if not (task_id := columns.text("task_id")):
            opening = opening_of(first.messages)
            content = unicodedata.normalize("NFC", exact_json.dumps([opening, tools, answer]))
            task_id = digest(content)[:16]
        row_id = given = columns.text("id")
        if not given:
            contents = [(list(map(as_message, one.messages)), one.reward) for one in found.values()]
            row_id = f"{task_id}/{digest(contents)[:8]}"
        (task_id + row_id).encode()  # raises if either is broken text

        logs = []
        place = row.place.encode(errors="backslashreplace")  # a file's name need not be valid text
        for suffix, one in found.items():
            texts = (
                exact_json.encoded(one.messages),
                exact_json.dumps(tools).encode() if tools else b"[]",
                exact_json.dumps(one.columns).encode(),
                place,
                answer.encode(),
            )
            logs.append((suffix, one.reward, one.label, b"\0".join(texts)))
        is_equal = "chosen" in found and found["chosen"].messages == found["rejected"].messages
        return ReadRow(task_id, row_id, not given, answer, is_equal, *_asked(first.messages), logs)


def _asked(messages: list[LogMessage]) -> tuple[int, bool]:
    start = turn_indices(messages)[0]
    opening = (as_message(m) for m in messages[:start] if role_of(m) != "system")
    text = normalise_prompt("\0".join(message["content"] for message in opening))
    name = hashlib.blake2b(text.encode(), digest_size=8).digest()
    return int.from_bytes(name), any(message["role"] == "user" for message in messages[start:])
