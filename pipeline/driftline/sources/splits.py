"""Assigns splits by hash, so that adding tasks moves none, and removes overlap between splits."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from driftline.core.hashing import uniform_from
from driftline.core.records import Split, Task

PRECEDENCE = {"holdout": 0, "validation": 1, "train": 2}
MANY_ANSWERS = 3
"""A prompt with so many answers stands for many tasks. With fewer, one of them may be a slip."""
_SHORT_ANSWER = 40
"""Longer answers, in characters, are several solutions of one task rather than several secrets."""


def normalise_prompt(text: str) -> str:
    """Normalises a prompt's letter case and spacing, for comparison."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def identity_of(task: Task) -> str:
    """What no two splits may share: the prompt, or the whole task where prompts tell nothing."""
    return task.identity or normalise_prompt(task.prompt)


def shared_prompts(tasks: Iterable[Task]) -> set[str]:
    """The prompts, normalised, of tasks that differ only in what the policy is not shown."""
    answers: dict[tuple[str, str | None], set[str]] = defaultdict(set)
    for task in tasks:
        if len(task.answer) <= _SHORT_ANSWER:
            answers[normalise_prompt(task.prompt), task.system].add(task.answer)
    return {prompt for (prompt, _), own in answers.items() if len(own) >= MANY_ANSWERS}


def content_of(task: Task) -> tuple[str, str | None, str]:
    """A key that is equal for duplicate tasks."""
    return identity_of(task), task.system, task.answer


def split_of(name: str, holdout: float, validation: float) -> Split:
    # The two shares grow from opposite ends, so changing one leaves the other as it was.
    point = uniform_from("split", name)
    return "holdout" if point < holdout else "validation" if point >= 1 - validation else "train"


def separate(tasks: Iterable[Task]) -> tuple[list[Task], list[tuple[Task, str]]]:
    """Removes duplicates. Returns the kept tasks, and the dropped ones with their reasons.

    A task that occurs in two splits stays only in the one further from training.
    """
    kept, dropped = [], []
    split_by_prompt: dict[str, Split] = {}
    seen: set[tuple[str, str | None, str]] = set()
    for task in sorted(tasks, key=lambda task: PRECEDENCE[task.split]):
        prompt = identity_of(task)
        content = content_of(task)
        if split_by_prompt.setdefault(prompt, task.split) != task.split:
            dropped.append((task, f"prompt_also_in_{split_by_prompt[prompt]}"))
        elif content in seen:
            dropped.append((task, "duplicate"))
        else:
            seen.add(content)
            kept.append(task)
    return kept, dropped


def require_training_share(holdout: float, validation: float) -> None:
    if holdout + validation >= 1:
        raise ValueError("holdout and validation leave nothing to train on. Lower them")
