"""Reads a scorer's gold data from the columns of a task's row."""

from collections.abc import Callable
from typing import Any

from driftline.core.errors import BadInputError
from driftline.core.records import Task
from driftline.sources.rows import Row
from driftline.sources.templates import as_template, columns_in, pick, usual_template


def column(task: Task, setting: str, template: str | None, *usual_names: str) -> Any:
    """Evaluates a column template on a task. With no template, the first of `usual_names` found."""
    row = Row(f"task {task.task_id}", {**task.columns})
    template = usual_template(row, usual_names) if template is None else as_template(template)
    if template and columns_in(template) == ["answer"] and task.answer:
        row = Row(row.place, {"answer": task.answer})  # the source's column may have any name
    return pick(template, row, setting) if template else None


def problem_in(read: Callable[[], object]) -> str | None:
    """Calls `read`, and returns its error message if it finds the data unusable."""
    try:
        read()
    except (BadInputError, ValueError) as error:
        return str(error)
    return None
