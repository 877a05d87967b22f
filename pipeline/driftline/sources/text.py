"""Decodes a text file, packed or not, in UTF-8, UTF-16, UTF-32 or Windows-1252."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

from driftline.core import progress
from driftline.core.errors import BadInputError
from driftline.sources.unpacking import unpacked

CHUNK_CHARACTERS = 2**20
_VALID_NON_ASCII = re.compile("[^\x00-\x7f\udc80-\udcff]")


def read_text(path: Path) -> Iterator[str]:
    """Yields the file's text in chunks, with plain line ends, so that a limit can stop it early.

    Bytes that do not decode come as lone surrogates, so that only their row is refused.
    """
    with unpacked(path) as data:
        encoding = json.detect_encoding(data.peek(4))
        stream = io.TextIOWrapper(data, encoding, errors="surrogateescape")
        is_cp1252: bool | None = None
        line = 1
        while chunk := stream.read(CHUNK_CHARACTERS):
            if "\0" in chunk:
                line += chunk.count("\n", 0, chunk.index("\0"))
                raise BadInputError(
                    f"{path}, line {line}: a NUL byte, so this is not plain text. Save it as UTF-8."
                )
            # Charset detectors judge a sample: they miss a first accent that comes late, and one
            # stray byte makes them give up on UTF-8.
            if is_cp1252 is None and not chunk.isascii():
                is_cp1252 = encoding.startswith("utf-8") and not _VALID_NON_ASCII.search(chunk)
                if is_cp1252:
                    progress.warn(f"{path} is not UTF-8, so it is read as Windows-1252.")
            if is_cp1252:  # UTF-8 that is mixed in becomes 0x81, which does not decode
                raw = _VALID_NON_ASCII.sub("\udc81", chunk).encode(errors="surrogateescape")
                chunk = raw.decode("cp1252", "surrogateescape")
            yield chunk
            line += chunk.count("\n")
