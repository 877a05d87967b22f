"""The verbs that check and run a recipe."""

from typing import Annotated

import typer

import driftline
from driftline.cli import output
from driftline.cli.options import AsJson, Assignments, RecipePath, StorePath, api_options
from driftline.stages import STAGES

app = typer.Typer()

_EXIT_REFUSED = 3


@app.command()
def init(
    name: Annotated[
        str, typer.Argument(help="quickstart, calculator, or a method's, such as drift-7b.")
    ] = "quickstart",
) -> None:
    """Write a shipped recipe here, with comments."""
    output.show(driftline.init(name))


@app.command()
def check(recipe: RecipePath, assignments: Assignments = None, store: StorePath = None) -> None:
    """Validate the recipe, its data and the chat template. Loads no weights."""
    counts = driftline.check(recipe, **api_options(assignments, store))
    tasks = ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.items())
    output.show(f"{recipe} is ready to run: {tasks}.")


@app.command()
def estimate(
    recipe: RecipePath,
    gpus: Annotated[
        str | None, typer.Option(metavar="COUNTxGB", help="Such as 8x80. Default: this machine.")
    ] = None,
    as_json: AsJson = False,
    assignments: Assignments = None,
    store: StorePath = None,
) -> None:
    """Predict each stage's tokens, memory and time. Loads no weights."""
    stages = driftline.estimate(recipe, gpus=gpus, **api_options(assignments, store))
    rows = list(map(vars, stages))
    output.show(output.as_json(rows) if as_json else output.as_table(list(rows[0]), rows, null="-"))
    if not all(stage.fits for stage in stages):
        raise typer.Exit(driftline.BadInputError.exit_status)


@app.command()
def run(
    recipe: RecipePath,
    until: Annotated[
        str | None, typer.Option(metavar="STAGE", help=f"One of: {', '.join(STAGES)}.")
    ] = None,
    assignments: Assignments = None,
    store: StorePath = None,
) -> None:
    """Run what is missing."""
    output.show(driftline.run(recipe, until=until, **api_options(assignments, store)).report)


@app.command()
def evaluate(
    recipe: RecipePath,
    model: Annotated[str, typer.Option(metavar="NAME", help="A Hub name, a folder or a release.")],
    as_json: AsJson = False,
    assignments: Assignments = None,
    store: StorePath = None,
) -> None:
    """Run the recipe's evaluation for any model. It samples no data and trains nothing."""
    result = driftline.evaluate(recipe, model, **api_options(assignments, store))
    output.show(output.as_json(result.evaluation or {}) if as_json else result.report)


@app.command()
def sweep(
    recipe: RecipePath,
    grid: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B", help="The values to try, as in weigh.beta=0.1,0.3."),
    ] = None,
    seeds: Annotated[int, typer.Option(help="Training runs for each combination.")] = 3,
    holdout: Annotated[
        bool, typer.Option("--holdout", help="Report the holdout too. It never decides the order.")
    ] = False,
    as_json: AsJson = False,
    assignments: Assignments = None,
    store: StorePath = None,
) -> None:
    """Train a grid of settings with several seeds, and rank them on the validation tasks."""
    from driftline.recipe.loading import parse_grid

    options = api_options(assignments, store)
    found = driftline.sweep(recipe, parse_grid(grid or ()), seeds=seeds, holdout=holdout, **options)
    output.show(output.as_json([one.as_row() for one in found.results]) if as_json else found)
    if any(result.error for result in found.results):
        raise typer.Exit(1)


@app.command()
def compare(
    recipe: RecipePath,
    further: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="METHOD")] = None,
    methods: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAMES", help="Separated by commas or spaces. Default: the five main methods."
        ),
    ] = None,
    assignments: Assignments = None,
    store: StorePath = None,
) -> None:
    """Train several methods from one sample, and print their results and costs."""
    names = " ".join([*(methods or ()), *(further or ())]).replace(",", " ").split()
    comparison = driftline.compare(recipe, names, **api_options(assignments, store))
    output.show(comparison)
    if any(result.error for result in comparison.results):
        raise typer.Exit(1)


@app.command()
def status(
    recipe: RecipePath,
    as_json: AsJson = False,
    assignments: Assignments = None,
    store: StorePath = None,
) -> None:
    """Say which stages are done, partial or missing."""
    rows = [vars(entry) for entry in driftline.status(recipe, **api_options(assignments, store))]
    if rows[-1]["round"] == 1:
        rows = [{name: value for name, value in row.items() if name != "round"} for row in rows]
    output.show(output.as_json(rows) if as_json else output.as_table(list(rows[0]), rows, null="-"))


@app.command()
def retrain(
    recipe: RecipePath,
    as_json: AsJson = False,
    assignments: Assignments = None,
    store: StorePath = None,
) -> None:
    """Train on what is new, and promote the result if it passes the gate. Made for cron."""
    cycle = driftline.retrain(recipe, **api_options(assignments, store))
    output.show(output.as_json(cycle.record) if as_json else cycle)
    if cycle.outcome == "refused":
        raise typer.Exit(_EXIT_REFUSED)


@app.command()
def rollback(recipe: RecipePath, assignments: Assignments = None, store: StorePath = None) -> None:
    """Restore the champion before the current one."""
    output.show(driftline.rollback(recipe, **api_options(assignments, store)))
