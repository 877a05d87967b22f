"""The `driftline` command."""

import io
import signal
import sys

from driftline.cli.verbs import app
from driftline.errors import DriftlineError


def main() -> None:
    # Unwinding, unlike the default action, stops a stage's process group on the way out.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):  # a scheduler's locale may be plain ASCII
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="driftline")
    except DriftlineError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
