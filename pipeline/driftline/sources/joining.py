"""Joins questions into longer tasks, as MEM1 does to make a policy keep track of several goals."""

from collections.abc import Sequence
from dataclasses import replace

from driftline.core.concurrency import batched
from driftline.core.hashing import digest, uniform_from
from driftline.core.records import Task

PARTS = "parts"
"""The column of a joined task that holds each question's answer and columns."""
_REQUEST = "Answer all {} questions, in order, and separate the answers with semicolons."


def joined(tasks: Sequence[Task], size: int) -> tuple[list[Task], list[Task]]:
    """Tasks of `size` questions, each from one split and system text, and the tasks left over."""
    groups: dict[tuple[str, str | None], list[Task]] = {}
    for task in sorted(tasks, key=lambda task: uniform_from("join", task.task_id)):
        groups.setdefault((task.split, task.system), []).append(task)
    batches = [batch for group in groups.values() for batch in batched(group, size)]
    left_over = [task for batch in batches if len(batch) < size for task in batch]
    return [_as_one(batch) for batch in batches if len(batch) == size], left_over


def _as_one(parts: Sequence[Task]) -> Task:
    questions = (f"{number}. {part.prompt}" for number, part in enumerate(parts, start=1))
    return replace(
        parts[0],
        task_id=digest([part.task_id for part in parts])[:16],
        prompt="\n".join([_REQUEST.format(len(parts)), *questions]),
        answer="; ".join(part.answer for part in parts),
        columns={PARTS: [{"answer": part.answer, "columns": part.columns} for part in parts]},
        identity=None,
    )
