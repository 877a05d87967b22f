"""Thin verbs over the Python API. Results go to standard output, and nothing else does."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import driftline
from driftline.cli import output

app = typer.Typer(
    help="Offline multi-turn post-training: sample once, score, weigh or pair, train.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

RecipePath = Annotated[Path, typer.Argument(metavar="RECIPE", help="A recipe file.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, as in weigh.beta=0.2."),
]
StorePath = Annotated[
    Path | None,
    typer.Option("--store", metavar="DIR", help="Default: $DRIFTLINE_STORE, else ./artifacts."),
]


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"


def _common(assignments: list[str] | None, store: Path | None) -> dict[str, Any]:
    from driftline.recipe.loading import parse_overrides

    return {"overrides": parse_overrides(assignments or ()), "store": store}


@app.command()
def init(
    name: Annotated[
        str, typer.Argument(help="quickstart, or a method's recipe, such as drift-7b or mdpo-7b.")
    ] = "quickstart",
) -> None:
    """Write a shipped recipe here, with comments."""
    print(driftline.init(name))


@app.command()
def check(recipe: RecipePath, assignments: Assignments = None, store: StorePath = None) -> None:
    """Validate the recipe, its data and the chat template. Loads no weights."""
    counts = driftline.check(recipe, **_common(assignments, store))
    tasks = ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.items())
    print(f"{recipe} is ready to run: {tasks}. Every gold answer is readable.")


@app.command()
def run(
    recipe: RecipePath,
    until: Annotated[
        str | None,
        typer.Option(
            metavar="STAGE",
            help="tasks, sample, score, tokenize, weigh, pair, reference, train or evaluate.",
        ),
    ] = None,
    assignments: Assignments = None,
    store: StorePath = None,
) -> None:
    """Run what is missing."""
    print(driftline.run(recipe, until=until, **_common(assignments, store)).report)


@app.command()
def compare(
    recipe: RecipePath,
    further: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="METHOD")] = None,
    methods: Annotated[
        list[str] | None,
        typer.Option(metavar="NAMES", help="Separated by commas or spaces. Default: all but sft."),
    ] = None,
    assignments: Assignments = None,
    store: StorePath = None,
) -> None:
    """Train several methods from one sample, and print their results and costs."""
    names = " ".join([*(methods or ()), *(further or ())]).replace(",", " ").split()
    comparison = driftline.compare(recipe, names, **_common(assignments, store))
    print(comparison)
    if any(result.error for result in comparison.results):
        raise typer.Exit(1)


@app.command()
def status(
    recipe: RecipePath,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
    assignments: Assignments = None,
    store: StorePath = None,
) -> None:
    """Say which stages are done, partial or missing."""
    rows = [vars(entry) for entry in driftline.status(recipe, **_common(assignments, store))]
    if rows[-1]["round"] == 1:
        rows = [{name: value for name, value in row.items() if name != "round"} for row in rows]
    print(output.as_json(rows) if as_json else output.as_table(list(rows[0]), rows, null="-"))


@app.command()
def sql(
    recipe: RecipePath,
    query: Annotated[str, typer.Argument(metavar="QUERY", help="DuckDB SQL.")],
    form: Annotated[Format, typer.Option("--format", help="How to print rows.")] = Format.TABLE,
    assignments: Assignments = None,
    store: StorePath = None,
) -> None:
    """Query the recipe's tables."""
    table = driftline.sql(recipe, query, **_common(assignments, store))
    names = output.distinct(table.column_names)
    rows = table.rename_columns(names).to_pylist()
    print(
        output.as_json(rows) if form is Format.JSON else output.as_table(names, rows, null="NULL")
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

    Console(soft_wrap=True).print(driftline.show(recipe, trajectory, **_common(assignments, store)))


@app.command()
def agree(
    recipe: RecipePath,
    first: Annotated[str, typer.Argument(metavar="SCORER", help="A scorer's name.")],
    second: Annotated[
        str | None, typer.Argument(metavar="[OTHER]", help="Default: the logs' own labels.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON object.")] = False,
    assignments: Assignments = None,
    store: StorePath = None,
) -> None:
    """Measure how far two scorers agree, and their biases."""
    found = driftline.agree(recipe, first, second, **_common(assignments, store))
    print(output.as_json(vars(found)) if as_json else found)


@app.command()
def export(
    recipe: RecipePath,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A new .jsonl or .json file.")],
    form: Annotated[
        str, typer.Option("--format", metavar="NAME", help="trl, openai or sharegpt.")
    ] = "trl",
    table: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="trajectories, pairs or labels. Default: the method's."),
    ] = None,
    split: Annotated[str | None, typer.Option(metavar="NAME", help="Default: all.")] = None,
    plain: Annotated[bool, typer.Option("--plain", help="No ids, scores or weights.")] = False,
    assignments: Assignments = None,
    store: StorePath = None,
) -> None:
    """Write the recipe's data for another trainer."""
    choices: dict[str, Any] = {"format": form, "table": table, "split": split, "plain": plain}
    print(driftline.export(recipe, file, **choices, **_common(assignments, store)))
