"""Names and sorts all the logs of an import, and finds the rows that contradict each other.

Only a short row for each log is in memory. Its texts stay in its part's file.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import polars as pl
import pyarrow as pa

from driftline.core.errors import BadInputError
from driftline.sources.log_parts import Parts
from driftline.sources.log_rows import Texts
from driftline.sources.log_tasks import with_reused_ids_apart

_LOCATION = ("part", "start", "size")


@dataclass(frozen=True)
class LogIndex:
    """Sorted by task and id, so that the order of the source's rows changes nothing."""

    parts: Parts
    logs: pl.DataFrame
    """The short columns of the `logs` table, and where each log is from and its texts are."""
    tasks: pa.Table
    """Positions in `logs`: each task's `first`, and one that is `answered`, or null if none is."""
    left_out: list[str]
    """For each row of the tasks that the index is `without`, the id of its first log."""

    @classmethod
    def of(
        cls, parts: Parts, count: int, trusted: Collection[int], without: Collection[str] = ()
    ) -> "LogIndex":
        """Indexes the first `count` parts. Raises BadInputError at their first contradiction.

        The sources in `trusted` keep their task ids, whatever their prompts.
        """
        logs = _named(pl.scan_parquet(list(map(parts.index_file, range(count))), glob=False))
        logs = with_reused_ids_apart(logs, trusted)
        _refuse_contradictions(logs, parts)
        is_wanted = ~pl.col("task_id").is_in(list(without))
        left_out = sorted(logs.filter(~is_wanted, "is_first_of_row")["trajectory_id"])
        logs = (
            logs.filter(is_wanted)
            .drop("row_id", "is_first_of_row")
            .sort("task_id", "trajectory_id")
        )
        answered = pl.when(pl.col("answer").is_not_null()).then("position").backward_fill()
        tasks = (
            logs.select("task_id", "answer")
            .with_row_index("position")
            .with_columns(answered=answered)
            .filter(_starts_a_run("task_id"))
        )
        is_own = pl.col("answered") < pl.col("position").shift(-1, fill_value=len(logs))
        tasks = tasks.select(first="position", answered=pl.when(is_own).then("answered"))
        return cls(parts, logs, tasks.to_arrow(), left_out)

    def texts(self, logs: pa.Table) -> Iterator[Texts]:
        """The texts of some rows of `logs`."""
        return self.parts.texts(zip(*(logs[name].to_pylist() for name in _LOCATION), strict=True))


def _named(entries: pl.LazyFrame) -> pl.DataFrame:
    """Gives each log its id. An answer becomes its hash, or null if it is empty."""
    answer, suffix, stem = pl.col("answer"), pl.col("suffix"), pl.col("row_id")
    logs = entries.with_columns(pl.when(answer != "").then(answer.hash())).collect()
    if logs["is_id_derived"].any():  # equal rows derive the same id, so the later ones are numbered
        logs = logs.with_columns(copy=_copy_numbers(logs))
        is_copy = pl.col("is_id_derived") & (pl.col("copy") > 1)
        stem = pl.when(is_copy).then(pl.format("{}-{}", stem, "copy")).otherwise(stem)
    return logs.select(
        *("task_id", "row_id", "answer", "reward", "label", *_LOCATION),
        *("prompt", "is_conversation", "source", "file", "is_first_of_row"),
        trajectory_id=pl.when(suffix == "").then(stem).otherwise(stem + "/" + suffix),
        rejected_id=pl.when(suffix == "chosen").then(stem + "/rejected"),
    )


def _copy_numbers(logs: pl.DataFrame) -> pl.Series:
    """For each log, how many rows up to its own have derived its row's id."""
    is_counted = pl.col("is_id_derived") & pl.col("is_first_of_row")
    rows = logs.select("row_id", one=is_counted.cast(pl.UInt32)).with_row_index()
    total = pl.col("one").cum_sum()
    before = pl.when(_starts_a_run("row_id")).then(total - pl.col("one")).forward_fill()
    numbered = rows.sort("row_id", maintain_order=True).select("index", copy=total - before)
    return numbered.sort("index")["copy"]


def _starts_a_run(column: str) -> pl.Expr:
    """On sorted rows, this does the work of `over` and `group_by` in a fraction of their memory."""
    return pl.col(column).ne_missing(pl.col(column).shift())


def _refuse_contradictions(logs: pl.DataFrame, parts: Parts) -> None:
    def first(condition: pl.Expr) -> dict[str, Any] | None:
        position = logs.select(condition.arg_true().first()).item()
        return None if position is None else logs.row(position, named=True)

    def place_and_answer(log: dict[str, Any] | None) -> tuple[str, str]:
        assert log
        [texts] = parts.texts([(log["part"], log["start"], log["size"])])
        return texts.place.decode(), texts.answer.decode()[:60]

    name, task, answer = pl.col("trajectory_id"), pl.col("task_id"), pl.col("answer")
    is_repeat = ~name.is_first_distinct()
    has_answer = answer.is_not_null()
    # The first row to bring a new answer for a task that already has one.
    is_new = pl.struct(task, answer).is_first_distinct()
    disagrees = has_answer & is_new & ~pl.when(has_answer).then(task).is_first_distinct()
    if (log := first(is_repeat | disagrees)) is None:
        return
    place, given = place_and_answer(log)
    if (owner := first(name == log["trajectory_id"])) != log:
        raise BadInputError(
            f"{place}: the id '{log['row_id']}' also names another row "
            f"({place_and_answer(owner)[0]}). If that column names the task, give it to "
            "trajectories.task_id. Otherwise point trajectories.id at a unique column, or set it "
            'to "" to derive ids.'
        )
    earlier, other = place_and_answer(first((task == log["task_id"]) & has_answer))
    raise BadInputError(
        f"{place}: task '{log['task_id']}' has the answer {given!r} here and {other!r} at "
        f"{earlier}. Mend one, or set trajectories.answer or trajectories.task_id to another "
        "column."
    )
