"""The ids, scores and weights that go with each row that leaves the store."""

from collections.abc import Mapping

import polars as pl

from driftline.store.artifacts import Artifact
from driftline.store.rows import scan


def records_of(table: str, artifacts: Mapping[str, Artifact], scorer: str) -> pl.DataFrame:
    """What each row says beside its messages."""

    def has(name: str) -> bool:
        return any(artifact.shards(name) for artifact in artifacts.values())

    rows = scan(table, artifacts)
    if table == "advantages":
        rows = rows.drop_nulls("weight").drop("history", "reason")
    if table == "trajectories":
        rows = rows.select("trajectory_id", "task_id")
        extras = [scan("logs", artifacts).select("trajectory_id", "reward")] if has("logs") else []
        if has("scores"):
            whole = scan("scores", artifacts).filter(pl.col("turn").is_null(), scorer=scorer)
            extras.append(
                whole.select("trajectory_id", **{"score" if extras else "reward": "value"})
            )
        extras += [scan("weights", artifacts).drop("task_id")] if has("weights") else []
        for extra in extras:
            rows = rows.join(extra, on="trajectory_id", how="left", maintain_order="left")
    tasks = scan("tasks", artifacts).select("task_id", "split", pl.col("answer").replace("", None))
    joined = rows.join(tasks, on="task_id", maintain_order="left").collect()
    # An empty column would shadow another when it is read back.
    empty = (column.name for column in joined if column.null_count() == joined.height)
    return joined.drop("partner_id", "partner_turn", *empty, strict=False)
