"""Progress and warnings. They go to standard error, since standard output carries results."""

import sys
from typing import Any

from tqdm import tqdm

from driftline.core.secrets import hidden
from driftline.core.tables import printable


def say(message: str) -> None:
    tqdm.write(printable(hidden(message)), file=sys.stderr)


def warn(message: str) -> None:
    say(f"warning: {message}")


def bar(label: str, total: int, unit: str, done: int = 0) -> Any:
    """A progress bar, which redraws rarely when it is being written to a log file."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        desc=printable(label),
        total=total,
        initial=done,
        unit=f" {unit}",
        file=sys.stderr,
        mininterval=interval,
        maxinterval=2 * interval,
        smoothing=0,
    )
