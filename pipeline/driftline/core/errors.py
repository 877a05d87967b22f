"""Errors that reach the user as one message, without a traceback."""

import difflib
import importlib.util
from collections.abc import Collection, Iterable

from driftline.core.secrets import hidden
from driftline.core.tables import printable


class DriftlineError(Exception):
    """A run failed. The message names the cause and what to do next."""

    exit_status = 1

    def __str__(self) -> str:
        """It may quote a row, a setting or a server, and ends up in terminals and logs."""
        return printable(hidden(super().__str__()))


class BadInputError(DriftlineError):
    """A recipe, data file, model or argument cannot be used as given."""

    exit_status = 2


class DivergedError(DriftlineError):
    """Training produced a NaN or collapsed. A rerun with the same settings would do the same."""


class UnscoredError(DriftlineError):
    """Too many of an evaluation's attempts could not be scored."""


def suggest(given: str, known: Iterable[str]) -> str:
    """A hint for an error message: the closest known name, or else a list of all of them."""
    names = list(known)
    if close := difflib.get_close_matches(given, names, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(names)}."


def require_known(kind: str, given: str, known: Collection[str]) -> None:
    if given not in known:
        raise BadInputError(f"There is no {kind} named '{given}'. {suggest(given, known)}")


def require_extra(module: str, extra: str, needed_by: str, otherwise: str = "") -> None:
    """Raises unless an optional library is installed. It is not imported."""
    if importlib.util.find_spec(module) is None:
        raise BadInputError(
            f"{needed_by} needs the library {module}. Install it with "
            f"`pip install 'driftline[{extra}]'`{otherwise and f', or {otherwise}'}."
        )


def one_line(error: BaseException) -> str:
    """Another library's error, short enough to quote inside one of ours."""
    text = " ".join(hidden(str(error)).split())
    return f"{type(error).__name__}: {text[:400]}" if text else type(error).__name__
