"""Stable digests, seeds and random numbers. Stored keys and splits depend on this encoding."""

import hashlib
import json
from pathlib import Path

from pydantic_core import to_json

_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False)


def digest(*parts: object) -> str:
    """96 bits of SHA-256 over JSON values, in hex. The order of mapping keys does not matter."""
    return hashlib.sha256(_ENCODER.encode(parts).encode()).hexdigest()[:24]


def text_digest(*parts: object) -> str:
    """Equals `digest` for parts without floats, whose mappings have their keys in order.

    It is twice as quick on long texts, which the standard encoder escapes slowly.
    """
    encoded = to_json(parts, ensure_ascii=True).replace(b"\x7f", rb"\u007f")
    return hashlib.sha256(encoded).hexdigest()[:24]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def seed_from(*parts: object) -> int:
    return as_seed(digest(*parts))


def as_seed(hexadecimal: str) -> int:
    """A digest as a 63-bit seed: vLLM takes signed 64-bit seeds and reads -1 as "unseeded"."""
    return int(hexadecimal[:16], 16) >> 1


def uniform_from(*parts: object) -> float:
    """A number in [0, 1) that depends on `parts` alone."""
    return (seed_from(*parts) >> 10) / 2**53
