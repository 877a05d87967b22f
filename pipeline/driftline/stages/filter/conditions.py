"""`filter.where` and `filter.function`: the user's own conditions on a trajectory's row."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from driftline.core import exact_json
from driftline.core.errors import BadInputError, one_line
from driftline.core.plugins import load_member
from driftline.recipe.sections import Recipe
from driftline.store.artifacts import Artifact
from driftline.store.schemas import SCHEMAS
from driftline.store.views import add_view

_AT_ONCE = 1024


def check_conditions(recipe: Recipe) -> None:
    """Tries them on empty tables, so that a slip is found before anything is sampled."""
    scorers = recipe.scorers if recipe.scores("sample") or recipe.scores("demonstrations") else ()
    list(refused(recipe, [], scorers, None))


def refused(
    recipe: Recipe, artifacts: Collection[Artifact], scorers: Collection[str], scratch: Path | None
) -> Iterator[tuple[str, str]]:
    """The id and the reason of each trajectory that a condition drops."""
    where, function = recipe.filter.where, recipe.filter.function
    if not (where or function):
        return
    with _rows(recipe, artifacts, scorers, scratch) as rows:
        if where:
            verdicts = rows.select(f"trajectory_id, ({where}\n) AS holds")
            if str(verdicts.types[-1]) != "BOOLEAN":
                raise BadInputError(f"filter.where: '{where}' is not true or false. Compare it.")
            for row in _streamed(verdicts.filter("holds IS NOT TRUE")):
                yield row["trajectory_id"], "where_null" if row["holds"] is None else "where"
        if function:
            is_good = _function(function)
            for row in _streamed(rows.filter(f"({where}\n)") if where else rows):
                if not is_good(row | {"columns": exact_json.loads_own(row["columns"])}):
                    yield row["trajectory_id"], "function"


@contextmanager
def _rows(
    recipe: Recipe, artifacts: Collection[Artifact], scorers: Collection[str], scratch: Path | None
) -> Iterator[Any]:
    """A row for each trajectory, with its task's columns and its scores."""
    import duckdb

    columns = {name: f"t.{name}" for name in SCHEMAS["trajectories"].names}
    columns |= {name: f"tasks.{name}" for name in ("split", "prompt", "answer", "system")}
    own = "logs USING (trajectory_id)" if recipe.trajectories else "task_columns USING (task_id)"
    joins = ["JOIN tasks USING (task_id)", f"JOIN {own}"]
    columns["columns"] = "columns"
    columns |= {"reward": "logs.reward", "label": "logs.label"} if recipe.trajectories else {}
    columns |= {"source": "split_part(t.task_id, ':', 1)"} if recipe.source_weights else {}
    for number, name in enumerate(scorers):
        text, table = name.replace("'", "''"), f"s{number}"
        whole = f"(FROM scores WHERE turn IS NULL AND scorer = '{text}')"
        joins.append(f"LEFT JOIN {whole} {table} ON {table}.trajectory_id = t.trajectory_id")
        if name == recipe.reward_scorer:
            columns |= {"value": f"{table}.value", "status": f"{table}.status"}
        columns[name] = f"{table}.value"
    selected = ", ".join(f"{value} AS {_quoted(name)}" for name, value in columns.items())
    limits: Any = {"memory_limit": "1GB", "temp_directory": str(scratch)} if scratch else {}
    with duckdb.connect(config=limits | {"preserve_insertion_order": False}) as connection:
        for table in ("trajectories", "tasks", "task_columns", "logs", "scores"):
            if not add_view(connection, table, artifacts):
                connection.register(table, SCHEMAS[table].empty_table())
        try:
            yield connection.sql(f"SELECT {selected} FROM trajectories t {' '.join(joins)}")
        except (duckdb.Error, OSError) as error:  # Arrow's reader turns the first into the second
            raise BadInputError(
                f"filter.where cannot be used ({one_line(error)}). It is one DuckDB condition on "
                f"the columns {', '.join(columns)}."
            ) from error


def _quoted(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


def _streamed(rows: Any) -> Iterator[dict[str, Any]]:
    for batch in rows.to_arrow_reader(_AT_ONCE):
        yield from batch.to_pylist()


def _function(name: str) -> Callable[[Mapping[str, Any]], bool]:
    try:
        if not callable(function := load_member(name)):
            raise ValueError(f"there is no function {name}")
    except ValueError as error:
        raise BadInputError(f"filter.function: {error}. Mend it.") from error

    def is_good(row: Mapping[str, Any]) -> bool:
        try:
            if not isinstance(verdict := function(row), bool | np.bool_):
                raise TypeError(f"it returned {type(verdict).__name__}")
        except Exception as error:
            raise BadInputError(
                f"filter.function failed on {row['trajectory_id']} ({one_line(error)}). It takes a "
                f"dictionary of {', '.join(row)}, and returns True or False."
            ) from error
        return bool(verdict)

    return is_good
