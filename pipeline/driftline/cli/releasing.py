"""The verbs on releases, and on the store as a whole."""

from pathlib import Path
from typing import Annotated

import typer

import driftline
from driftline.cli import output
from driftline.cli.options import AsJson, Assignments, RecipePath, StorePath, api_options

app = typer.Typer()

Name = Annotated[str, typer.Argument(metavar="NAME@VERSION", help="A release.")]
Url = Annotated[
    str,
    typer.Argument(
        metavar="URL",
        help="A folder, s3://bucket/folder, hf://datasets/owner/name or hf://owner/name.",
    ),
]
_TARGET = "A release, an artifact's folder or a recipe."
_CARDS = Path("data_cards")


@app.command()
def release(
    recipe: RecipePath,
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="[NAME[@VERSION]]", help="Default: the recipe's name, and the next number."
        ),
    ] = None,
    model: Annotated[bool, typer.Option("--model", help="The model, not the data set.")] = False,
    cards: Annotated[Path, typer.Option(metavar="DIR", help="Where its card is copied.")] = _CARDS,
    assignments: Assignments = None,
    store: StorePath = None,
) -> None:
    """Give the recipe's data set or model a name that never changes. Runs what is missing."""
    options = api_options(assignments, store)
    made = driftline.release(recipe, name, model=model, cards=cards, **options)
    output.show(f"{made.name}: {made.path}\ncard: {made.card}")


@app.command()
def push(name: Name, url: Url, store: StorePath = None) -> None:
    """Copy a release to another place."""
    output.show(driftline.push(name, url, store=store))


@app.command()
def pull(name: Name, url: Url, store: StorePath = None) -> None:
    """Copy a release into the store, or mend the one that is there."""
    output.show(driftline.pull(name, url, store=store).path)


@app.command()
def lineage(
    target: Annotated[str, typer.Argument(metavar="TARGET", help=_TARGET)],
    as_json: AsJson = False,
    assignments: Assignments = None,
    store: StorePath = None,
) -> None:
    """Trace a model or a data set back to its tasks."""
    found = driftline.lineage(target, **api_options(assignments, store))
    output.show(output.as_json(list(map(vars, found))) if as_json else "\n".join(map(str, found)))


@app.command()
def diff(
    first: Name,
    second: Annotated[str, typer.Argument(metavar="OTHER@VERSION", help="Another.")],
    as_json: AsJson = False,
    store: StorePath = None,
) -> None:
    """Show the settings, figures and rows that differ between two releases."""
    found = driftline.diff(first, second, store=store)
    output.show(output.as_json(vars(found)) if as_json else found)


@app.command()
def verify(
    targets: Annotated[
        list[str] | None,
        typer.Argument(metavar="[TARGET]...", help=f"{_TARGET} Default: the whole store."),
    ] = None,
    assignments: Assignments = None,
    store: StorePath = None,
) -> None:
    """Check every file against its digest, and name what is damaged."""
    found = driftline.verify(targets or (), **api_options(assignments, store))
    output.show(found)
    if found.damage:
        raise typer.Exit(1)


@app.command()
def gc(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list them.")] = False,
    everything: Annotated[
        bool, typer.Option("--all", help="The recipes' latest runs too.")
    ] = False,
    store: StorePath = None,
) -> None:
    """Remove the artifacts that no release, running command or latest run needs."""
    output.show(driftline.gc(dry_run=dry_run, keep_runs=not everything, store=store))
