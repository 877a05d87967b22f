"""Keeps imported tasks honest: an id holds one prompt, and a prompt lies in one split.

Both work on the index of an import, where `prompt` is a hash of a log's opening.
"""

from collections.abc import Callable, Collection

import polars as pl

from driftline.core.records import Split
from driftline.sources.splits import MANY_ANSWERS

SplitOf = Callable[[int, str], Split]
"""From the number of a source and a name, the split that the source's shares give."""


def with_reused_ids_apart(logs: pl.DataFrame, trusted: Collection[int]) -> pl.DataFrame:
    """Gives each prompt of a reused task id its own. `given_id` is the id of those that change.

    The conversations of one file stay together, since a simulated user rewords its task each time.
    """
    prompt, task = pl.col("prompt"), pl.col("task_id")
    own = logs.lazy().select("task_id", "source", "file", "prompt", "is_conversation")
    own = own.with_row_index().filter(~pl.col("source").is_in(list(trusted)))
    in_file = ["task_id", "file"]
    wording = pl.when(pl.col("is_conversation").any().over(in_file)).then(
        prompt.min().over(in_file)
    )
    suspects = own.filter((prompt.min() != prompt.max()).over(task.hash())).collect()
    unlike = suspects.with_columns(prompt=wording.otherwise(prompt))
    unlike = unlike.filter(prompt.n_unique().over(task) > 1)
    names = [f"{name}#{hashed >> 32:08x}" for name, hashed in unlike["task_id", "prompt"].rows()]
    given = pl.repeat(None, len(logs), dtype=pl.String, eager=True)
    return logs.with_columns(
        task_id=logs["task_id"].clone().scatter(unlike["index"], pl.Series(names, dtype=pl.String)),
        given_id=given.scatter(unlike["index"], unlike["task_id"]),
    )


def reworded_tasks(logs: pl.DataFrame) -> int:
    """How many tasks have openings in several wordings. The logs are sorted by task."""
    is_reworded = pl.col("prompt").ne(pl.col("prompt").shift()) & (
        pl.col("task_id") == pl.col("task_id").shift()
    )
    return logs.filter(is_reworded)["task_id"].n_unique()


def moved_tasks(
    logs: pl.DataFrame, trusted: Collection[int], split_of: SplitOf
) -> dict[str, Split]:
    """The new split of each task that shares a prompt with a task of another split."""
    prompt, task = pl.col("prompt"), pl.col("task_id")
    own = logs.lazy().select("task_id", "given_id", "source", "prompt", "answer")
    own = own.filter(~pl.col("source").is_in(list(trusted)))
    shared = own.filter((task.hash().min() != task.hash().max()).over(prompt)).collect()
    # As with tasks, one prompt that has many answers stands for many tasks.
    is_hidden = pl.col("answer").drop_nulls().n_unique().over(prompt) >= MANY_ANSWERS
    links = shared.with_columns(key=pl.struct(prompt, pl.when(is_hidden).then("answer")))
    links = links.unique(["task_id", "key"], maintain_order=True)
    if links.is_empty():
        return {}
    names = links.select("source", pl.col("given_id").fill_null(task)).iter_rows()
    links = links.with_columns(
        split=pl.Series([split_of(*one) for one in names]), group=_groups(links)
    )
    leaking = links.filter(pl.col("split").n_unique().over("group") > 1)
    groups = leaking.group_by("group").agg(pl.col("source").first(), prompt.min(), task, "split")
    moved, most = dict[str, Split](), logs["task_id"].n_unique() / 2
    for _, source, hashed, tasks, splits in groups.iter_rows():
        # An opening such as "Hi" may link most tasks, which no holdout could take.
        split = "train" if len(set(tasks)) > most else split_of(source, f"prompt {hashed}")
        moved |= {name: split for name, old in zip(tasks, splits, strict=True) if old != split}
    return moved


def _groups(links: pl.DataFrame) -> pl.Series:
    """Numbers the sets of tasks that prompts link, directly or through other tasks."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    tasks = links["task_id"].rank("dense").to_numpy()
    prompts = links["key"].hash().rank("dense").to_numpy() + len(links)
    size = 2 * len(links) + 1
    graph = coo_array(([True] * len(links), (tasks, prompts)), shape=(size, size))
    return pl.Series(connected_components(graph, directed=False)[1][tasks])
