"""Text as editors and spreadsheets save it: gzipped or not, in any of their encodings."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path

from driftline.core import progress
from driftline.core.errors import BadInputError

_PIECE = 2**20
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_MULTI_BYTE = re.compile("[^\x00-\x7f\udc80-\udcff]")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16's, with which it begins
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path) -> Iterator[str]:
    """The file in pieces, with plain line ends, so that a limit can stop it being read whole.

    Stray bytes in a UTF-8 file come as lone surrogates, to be refused with the row they are in.
    """
    with path.open("rb") as file:
        data = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        encoding = _encoding(data.peek(4)[:4])
        stream = io.TextIOWrapper(data, encoding, errors="surrogateescape")
        is_legacy: bool | None = None  # until a character beyond ASCII decides it
        line = 1
        while piece := stream.read(_PIECE):
            if "\0" in piece:
                line += piece.count("\n", 0, piece.index("\0"))
                raise BadInputError(
                    f"{path}, line {line}: a NUL byte, so this is not plain text. Save it as UTF-8."
                )
            if is_legacy is None and not piece.isascii():
                is_legacy = encoding == "utf-8-sig" and not _MULTI_BYTE.search(piece)
                if is_legacy:
                    progress.warn(f"{path} is not UTF-8, so it is read as Windows-1252.")
            yield _as_windows_1252(piece) if is_legacy else piece
            line += piece.count("\n")


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    # Every format here starts with ASCII, so in UTF-16 without a mark, every other byte is 0.
    zeros = "".join("x" if byte else "0" for byte in start)
    return {"x0x0": "utf-16-le", "0x0x": "utf-16-be"}.get(zeros, "utf-8-sig")


def _as_windows_1252(piece: str) -> str:
    """Text that is valid UTF-8 means a mixture of encodings, and is marked as broken."""
    marked = _MULTI_BYTE.sub("\ud800", piece)
    return _STRAY_BYTE.sub(
        lambda stray: bytes([ord(stray[0]) - 0xDC00]).decode("cp1252", "surrogateescape"), marked
    )
