"""Giving each task a split that later tasks cannot move, and keeping the splits apart."""

import unicodedata
from collections.abc import Iterable

from driftline.core.hashing import uniform_from
from driftline.core.records import Split, Task

_PRECEDENCE = {"holdout": 0, "validation": 1, "train": 2}


def plain_text(text: str) -> str:
    """The form in which prompts are compared: without regard to letter case or spacing."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def content_of(task: Task) -> tuple[str, str | None, str]:
    """Equal for tasks that are duplicates of each other."""
    return plain_text(task.prompt), task.system, task.answer


def split_of(name: str, holdout: float, validation: float) -> Split:
    # The two shares grow from opposite ends, so changing one leaves the other as it was.
    point = uniform_from("split", name)
    return "holdout" if point < holdout else "validation" if point >= 1 - validation else "train"


def separate(tasks: Iterable[Task]) -> tuple[list[Task], list[tuple[Task, str]]]:
    """The tasks to keep, and the others with a reason.

    A prompt that occurs in two splits stays only in the one further from training.
    """
    kept, dropped = [], []
    homes: dict[str, Split] = {}
    seen: set[tuple[str, str | None, str]] = set()
    for task in sorted(tasks, key=lambda task: _PRECEDENCE[task.split]):
        prompt = plain_text(task.prompt)
        content = content_of(task)
        if homes.setdefault(prompt, task.split) != task.split:
            dropped.append((task, f"prompt_also_in_{homes[prompt]}"))
        elif content in seen:
            dropped.append((task, "duplicate"))
        else:
            seen.add(content)
            kept.append(task)
    return kept, dropped
