"""The verbs that read what a recipe has finished."""

from pathlib import Path
from typing import TYPE_CHECKING

from driftline.api.arguments import Location, Overrides, in_store, opened
from driftline.core.errors import BadInputError
from driftline.executor.absent_models import finished_artifacts
from driftline.executor.runner import Runner
from driftline.recipe.loading import RecipeText
from driftline.releases.exports import writing
from driftline.reports.agreement import Agreement, measure
from driftline.store.files import write_text
from driftline.store.releases import as_name

if TYPE_CHECKING:
    import pyarrow as pa

    from driftline.reports.inspection import Transcript


def sql(
    recipe: Location, query: str, *, overrides: Overrides = None, store: Location | None = None
) -> "pa.Table":
    """Runs a DuckDB query over the tables of the recipe's finished stages. It needs no model."""
    from driftline.reports.queries import Tables

    with in_store(store) as root:
        text = RecipeText.read(Path(recipe), overrides or {})
        return Tables(finished_artifacts(text, root)).query(query)


def show(
    recipe: Location,
    trajectory_id: str | None = None,
    *,
    overrides: Overrides = None,
    store: Location | None = None,
) -> "Transcript":
    """Shows one trajectory as the trainer sees it. A task's id, or none, picks an example."""
    from driftline.reports.inspection import transcript

    with opened(recipe, overrides, store) as project:
        return transcript(project, trajectory_id)


def agree(
    recipe: Location,
    first: str,
    second: str | None = None,
    *,
    overrides: Overrides = None,
    store: Location | None = None,
) -> Agreement:
    """Measures how far two scorers agree. The second defaults to the logs' own labels."""
    with opened(recipe, overrides, store) as project:
        return measure(project.settled(), project.data(), first, second)


def export(
    recipe: Location,
    output: Location,
    *,
    format: str = "trl",
    table: str | None = None,
    split: str | None = None,
    plain: bool = False,
    overrides: Overrides = None,
    store: Location | None = None,
) -> writing.Export:
    """Writes trajectories, pairs or labels, by default what the method trains on, to a new file."""
    with opened(recipe, overrides, store) as project:
        return writing.export(project, Path(output), format, table, split, plain=plain)


def report(
    recipe: Location,
    output: Location | None = None,
    *,
    build: bool = False,
    overrides: Overrides = None,
    store: Location | None = None,
) -> Path:
    """Writes one HTML page on the finished stages. `build` first runs those before training."""
    from driftline.reports.html.page import page

    with opened(recipe, overrides, store) as project:
        default = project.store.root / "reports" / f"{as_name(project.recipe.name)}.html"
        path = Path(output or default)
        if path.suffix.lower() not in (".html", ".htm"):
            raise BadInputError(
                f"{path}: a report replaces the file that it is given. End it in .html."
            )
        if build:
            Runner(project).run_data()
        write_text(path, page(project))
        return path
