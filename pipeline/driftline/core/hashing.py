"""Stable digests, seeds and random numbers. Stored keys and splits depend on this encoding."""

import hashlib
import json
from pathlib import Path


def digest(*parts: object) -> str:
    """96 bits of SHA-256 over JSON values, in hex. The order of mapping keys does not matter."""
    encoded = json.dumps(parts, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(encoded.encode()).hexdigest()[:24]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def seed_from(*parts: object) -> int:
    """A 63-bit seed: vLLM takes signed 64-bit seeds and reads -1 as "unseeded"."""
    return int(digest(*parts)[:16], 16) >> 1


def uniform_from(*parts: object) -> float:
    """A number in [0, 1) that depends on `parts` alone."""
    return (seed_from(*parts) >> 10) / 2**53
