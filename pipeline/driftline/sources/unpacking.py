"""Opens a file that may be packed with gzip or zstd, and refuses one that unpacks without end."""

import gzip
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from driftline.core.errors import BadInputError

_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
ALWAYS_UNPACKED = 2**27
"""So many bytes are read however small the file is."""
_MOST_GROWTH = {_GZIP: 250, _ZSTD: 2500}
"""Logs grow 5 to 100 times, and under zstd several hundred if they repeat a long prompt."""


@contextmanager
def unpacked(path: Path) -> Iterator[io.BufferedReader]:
    """The file's bytes. Its start says how it is packed, whatever its ending."""
    with path.open("rb") as file:
        start = file.peek(4)
        packing = next((mark for mark in _MOST_GROWTH if start.startswith(mark)), None)
        if packing is None:
            yield file
        else:
            _limit_growth(path, packing)
            yield io.BufferedReader(_unpacking(file, packing))


def _unpacking(file: io.BufferedReader, packing: bytes) -> Any:
    if packing == _GZIP:
        return gzip.GzipFile(fileobj=file)
    return pa.CompressedInputStream(file, "zstd")


def _limit_growth(path: Path, packing: bytes) -> None:
    """A pass of its own, since unpacking is far quicker than parsing, and holds no row."""
    size, most = 0, _MOST_GROWTH[packing]
    with path.open("rb") as file:
        data = _unpacking(file, packing)
        while chunk := data.read(2**22):
            if (size := size + len(chunk)) > ALWAYS_UNPACKED + most * file.tell():
                raise BadInputError(
                    f"{path} unpacks to over {most:,} times its size, which is the limit for a "
                    "packed file. If it is real data, unpack it yourself and name the result."
                )
