"""The verbs that read what a recipe has finished."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import driftline
from driftline.cli import output
from driftline.cli.options import AsJson, Assignments, RecipePath, StorePath, api_options

app = typer.Typer()

Format = Literal["table", "json"]


@app.command()
def sql(
    recipe: RecipePath,
    query: Annotated[str, typer.Argument(metavar="QUERY", help="DuckDB SQL.")],
    form: Annotated[Format, typer.Option("--format", help="How to print rows.")] = "table",
    assignments: Assignments = None,
    store: StorePath = None,
) -> None:
    """Query the recipe's tables."""
    table = driftline.sql(recipe, query, **api_options(assignments, store))
    names = output.distinct(table.column_names)
    rows = table.rename_columns(names).to_pylist()
    output.show(
        output.as_json(rows) if form == "json" else output.as_table(names, rows, null="NULL")
    )


@app.command()
def show(
    recipe: RecipePath,
    trajectory: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="A trajectory's or a task's id.")
    ] = None,
    assignments: Assignments = None,
    store: StorePath = None,
) -> None:
    """Print one trajectory as the trainer sees it, with its scores and its part in training."""
    from rich.console import Console

    transcript = driftline.show(recipe, trajectory, **api_options(assignments, store))
    Console(soft_wrap=True).print(transcript)


@app.command()
def agree(
    recipe: RecipePath,
    first: Annotated[str, typer.Argument(metavar="SCORER", help="A scorer's name.")],
    second: Annotated[
        str | None, typer.Argument(metavar="[OTHER]", help="Default: the logs' own labels.")
    ] = None,
    as_json: AsJson = False,
    assignments: Assignments = None,
    store: StorePath = None,
) -> None:
    """Measure how far two scorers agree, and their biases."""
    found = driftline.agree(recipe, first, second, **api_options(assignments, store))
    output.show(output.as_json(vars(found)) if as_json else found)


@app.command()
def export(
    recipe: RecipePath,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A new .jsonl or .json file.")],
    form: Annotated[
        str, typer.Option("--format", metavar="NAME", help="trl, openai or sharegpt.")
    ] = "trl",
    table: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="trajectories, pairs, labels, advantages or groups. Default: the method's.",
        ),
    ] = None,
    split: Annotated[str | None, typer.Option(metavar="NAME", help="Default: all.")] = None,
    plain: Annotated[bool, typer.Option("--plain", help="No ids, scores or weights.")] = False,
    assignments: Assignments = None,
    store: StorePath = None,
) -> None:
    """Write the recipe's data for another trainer."""
    choices: dict[str, Any] = {"format": form, "table": table, "split": split, "plain": plain}
    output.show(driftline.export(recipe, file, **choices, **api_options(assignments, store)))


@app.command()
def report(
    recipe: RecipePath,
    file: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Default: reports/NAME.html in the store."
        ),
    ] = None,
    build: Annotated[
        bool, typer.Option("--build", help="First run the stages before training.")
    ] = False,
    assignments: Assignments = None,
    store: StorePath = None,
) -> None:
    """Write one HTML page on the data, the training and the result."""
    output.show(driftline.report(recipe, file, build=build, **api_options(assignments, store)))
