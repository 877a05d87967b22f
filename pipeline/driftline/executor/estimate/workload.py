"""Counts a recipe's tokens without a tokenizer, as if every turn ran to its cap."""

import math
from dataclasses import dataclass

import polars as pl

from driftline.recipe.sections import Recipe
from driftline.rollouts.dialogue import RolloutSpec
from driftline.store.artifacts import Artifact
from driftline.store.rows import scan

_BYTES_IN_A_TOKEN = 3.5
_MARKUP = 30
"""The tokens that a chat template adds to a prompt, or to a turn with its feedback."""


@dataclass(frozen=True)
class Dialogues:
    """Some tasks and their dialogues. Lengths are in tokens, and `prompt` and `rest` are means."""

    tasks: int
    per_task: float
    prompt: float
    rest: float
    """All that follows the prompt."""
    longest: int

    @property
    def count(self) -> float:
        return self.tasks * self.per_task

    @property
    def length(self) -> float:
        return self.prompt + self.rest

    @property
    def tokens(self) -> float:
        """With each task's prompt counted once, as the sampler and the trainer compute it."""
        return self.tasks * self.prompt + self.count * self.rest


def played(task_set: Artifact, split: str, spec: RolloutSpec, context: int) -> Dialogues:
    """The dialogues that sampling makes of a split's tasks."""
    tasks, prompt, longest = _prompts(task_set, split)
    turns = spec.environment.max_turns
    rest = min(turns * spec.max_tokens, spec.max_total_tokens or math.inf) + (turns - 1) * _MARKUP
    most = int(min(longest + rest, context))
    return Dialogues(tasks, spec.per_task, prompt, max(0, min(rest, context - prompt)), most)


def trained_on(recipe: Recipe, task_set: Artifact, context: int) -> Dialogues:
    """The dialogues of the training split: logs, demonstrations or samples."""
    if recipe.trajectories and not recipe.dataset.is_online:
        table, size = "logs", pl.col("messages").str.len_bytes()
    elif recipe.imitates_demonstrations and task_set.shards("demonstrations"):
        texts = pl.element().struct.field("content").str.len_bytes()
        table, size = "demonstrations", pl.col("messages").list.eval(texts).list.sum()
    else:
        return played(task_set, "train", recipe.sample, context)
    tasks, prompt, _ = _prompts(task_set, "train")
    lengths = scan(table, {"tasks": task_set}).select("task_id", size=size)
    own = lengths.join(_tasks(task_set, "train"), on="task_id", how="semi")
    count, mean, longest = _summary(own, pl.col("size"))
    outside = 0 if table == "logs" else prompt  # a log holds its prompt
    rest = max(0, min(outside + mean, context) - prompt)
    return Dialogues(
        tasks, count / max(1, tasks), prompt, rest, int(min(outside + longest, context))
    )


def _tasks(task_set: Artifact, split: str) -> pl.LazyFrame:
    return scan("tasks", {"tasks": task_set}).filter(split=split)


def _prompts(task_set: Artifact, split: str) -> tuple[int, float, float]:
    size = pl.sum_horizontal(pl.col("prompt", "system").str.len_bytes())
    return _summary(_tasks(task_set, split), size)


def _summary(rows: pl.LazyFrame, size: pl.Expr) -> tuple[int, float, float]:
    """The number of rows, and their mean and greatest length in tokens, from `size` in bytes."""
    tokens = size / _BYTES_IN_A_TOKEN + _MARKUP
    found = rows.select(pl.len(), mean=tokens.mean(), most=tokens.max()).fill_null(0)
    count, mean, most = found.collect(engine="streaming").row(0)
    return count, mean, most
