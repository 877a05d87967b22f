"""The `driftline` command: thin verbs over the Python API. Only results go to standard output."""

import io
import signal
import sys
from importlib import metadata
from typing import Annotated

import typer

from driftline.cli import reading, releasing, running
from driftline.core import progress
from driftline.core.errors import DriftlineError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for verbs in (running, reading, releasing):
    app.add_typer(verbs.app)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"driftline {metadata.version('driftline')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Offline multi-turn post-training: sample once, score, weigh or pair, train."""


def main() -> None:
    # Unwinding, unlike the default action, stops a stage's process group on the way out.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):  # a scheduler's locale may be plain ASCII
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="driftline")
    except DriftlineError as error:
        progress.say(f"error: {error}")
        sys.exit(error.exit_status)
