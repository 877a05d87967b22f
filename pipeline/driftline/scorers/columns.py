"""A scorer's gold data, from the columns of a task's row."""

from collections.abc import Callable
from typing import Any

from driftline.core.errors import BadInputError
from driftline.core.records import Task
from driftline.sources.rows import Row
from driftline.sources.templates import as_template, columns_in, pick, usual_template


def column(task: Task, setting: str, template: str | None, *usual_names: str) -> Any:
    """What a scorer's template gives for a task. Without one, the first usual column, or None."""
    row = Row(f"task {task.task_id}", {**task.columns})
    template = usual_template(row, usual_names) if template is None else as_template(template)
    if template and columns_in(template) == ["answer"] and task.answer:
        row = Row(row.place, {"answer": task.answer})  # whatever its column was named
    return pick(template, row, setting) if template else None


def problem_in(read: Callable[[], object]) -> str | None:
    """The complaint of a function that reads a task's gold data, if it has one."""
    try:
        read()
    except (BadInputError, ValueError) as error:
        return str(error)
    return None
