"""Assigns splits by hash, so that adding tasks moves none, and removes overlap between splits."""

import unicodedata
from collections.abc import Iterable

from driftline.core.hashing import uniform_from
from driftline.core.records import Split, Task

_PRECEDENCE = {"holdout": 0, "validation": 1, "train": 2}


def normalise_prompt(text: str) -> str:
    """Normalises a prompt's letter case and spacing, for comparison."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def content_of(task: Task) -> tuple[str, str | None, str]:
    """A key that is equal for duplicate tasks."""
    return normalise_prompt(task.prompt), task.system, task.answer


def split_of(name: str, holdout: float, validation: float) -> Split:
    # The two shares grow from opposite ends, so changing one leaves the other as it was.
    point = uniform_from("split", name)
    return "holdout" if point < holdout else "validation" if point >= 1 - validation else "train"


def separate(tasks: Iterable[Task]) -> tuple[list[Task], list[tuple[Task, str]]]:
    """Removes duplicates. Returns the kept tasks, and the dropped ones with their reasons.

    A prompt that occurs in two splits stays only in the one further from training.
    """
    kept, dropped = [], []
    split_by_prompt: dict[str, Split] = {}
    seen: set[tuple[str, str | None, str]] = set()
    for task in sorted(tasks, key=lambda task: _PRECEDENCE[task.split]):
        prompt = normalise_prompt(task.prompt)
        content = content_of(task)
        if split_by_prompt.setdefault(prompt, task.split) != task.split:
            dropped.append((task, f"prompt_also_in_{split_by_prompt[prompt]}"))
        elif content in seen:
            dropped.append((task, "duplicate"))
        else:
            seen.add(content)
            kept.append(task)
    return kept, dropped
