"""Lets a recipe be planned without its models' files, by what a store has recorded of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class StandIn:
    contents: dict[str, str] = field(default_factory=dict)
    """The model's part in keys. By default, one that no stored artifact has."""
    folder: Path | None = None
    """A model that was trained from it, and so has its config."""


STAND_INS: ContextVar[dict[str, StandIn] | None] = ContextVar("stand_ins", default=None)
"""By the name of each model that was found absent. None where an absent model is an error."""


@contextmanager
def allowing_absent_models() -> Iterator[dict[str, StandIn]]:
    stand_ins: dict[str, StandIn] = {}
    token = STAND_INS.set(stand_ins)
    try:
        yield stand_ins
    finally:
        STAND_INS.reset(token)
