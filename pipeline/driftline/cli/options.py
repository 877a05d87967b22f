"""The arguments that the verbs share."""

from pathlib import Path
from typing import Annotated, Any

import typer

RecipePath = Annotated[Path, typer.Argument(metavar="RECIPE", help="A recipe file.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, as in weigh.beta=0.2."),
]
StorePath = Annotated[
    Path | None,
    typer.Option("--store", metavar="DIR", help="Default: $DRIFTLINE_STORE, else ./artifacts."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def api_options(assignments: list[str] | None, store: Path | None) -> dict[str, Any]:
    from driftline.recipe.loading import parse_overrides

    return {"overrides": parse_overrides(assignments or ()), "store": store}
