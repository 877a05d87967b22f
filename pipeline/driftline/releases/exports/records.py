"""The ids, scores and weights that accompany each exported or released row."""

from collections.abc import Mapping

import polars as pl

from driftline.store.artifacts import Artifact
from driftline.store.rows import has_table, scan


def records_of(table: str, artifacts: Mapping[str, Artifact], scorer: str) -> pl.DataFrame:
    """One record for each row of `table`, with every column but the messages."""
    rows = scan(table, artifacts)
    if table == "advantages":
        rows = rows.drop_nulls("weight").drop("history", "reason")
    if table == "trajectories":
        rows = rows.select("trajectory_id", "task_id")
        extras = []
        if has_table("logs", artifacts):
            extras.append(scan("logs", artifacts).select("trajectory_id", "reward"))
        if has_table("scores", artifacts):
            whole = scan("scores", artifacts).filter(pl.col("turn").is_null(), scorer=scorer)
            name = "score" if extras else "reward"  # a log keeps its own reward
            extras.append(whole.select("trajectory_id", pl.col("value").alias(name)))
        if has_table("weights", artifacts):
            extras.append(scan("weights", artifacts).drop("task_id"))
        for extra in extras:
            rows = rows.join(extra, on="trajectory_id", how="left", maintain_order="left")
    tasks = scan("tasks", artifacts).select("task_id", "split", pl.col("answer").replace("", None))
    joined = rows.join(tasks, on="task_id", maintain_order="left").collect()
    # An empty column would shadow another when it is read back.
    empty = (column.name for column in joined if column.null_count() == joined.height)
    return joined.drop("partner_id", "partner_turn", *empty, strict=False)
