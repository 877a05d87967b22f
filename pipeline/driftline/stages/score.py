"""The score stage: one artifact for each scorer, shard for shard with the sample."""

from collections import defaultdict
from functools import partial
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq

from driftline import progress
from driftline.hashing import digest
from driftline.scorers.base import Verifier
from driftline.scorers.scoring import score_trajectories, scored_digest
from driftline.store.artifacts import Artifact, Draft, Rows, shard_path
from driftline.store.jobs import Job
from driftline.store.reuse import Reusable
from driftline.store.rows import read_tasks, read_trajectories


def job(name: str, verifier: Verifier, tasks: Artifact, sample: Artifact) -> Job:
    spec = {"name": name, "scorer": verifier.identity()}
    build = partial(_build, name, verifier, tasks, sample)
    return Job("score", 1, spec, build, {"tasks": tasks, "sample": sample}, digest(spec["scorer"]))


def _build(name: str, verifier: Verifier, tasks: Artifact, sample: Artifact, draft: Draft) -> None:
    by_id = {task.task_id: task for task in read_tasks(tasks)}
    earlier = Reusable(draft.relatives, "scores", "scored_digest", _settled_scores)
    shards = sample.shards("trajectories")
    with progress.bar(f"score {name}", len(shards), "shard") as bar:
        for index, shard in enumerate(shards):
            if not draft.has_shard(index, "scores"):
                trajectories = read_trajectories(shard)
                known = [earlier.get(scored_digest(by_id[t.task_id], t)) for t in trajectories]
                unknown = [t for t, rows in zip(trajectories, known, strict=True) if rows is None]
                fresh = iter(score_trajectories(verifier, by_id, unknown))
                rows = [
                    row | {"trajectory_id": trajectory.trajectory_id, "scorer": name}
                    for trajectory, found in zip(trajectories, known, strict=True)
                    for row in found or next(fresh)
                ]
                draft.write_shard(index, {"scores": rows})
            bar.update()
    _count(name, [shard_path(draft.path, "scores", index) for index in range(len(shards))], draft)


def _settled_scores(shard: Path) -> dict[str, Rows]:
    """The rows for each digest, unless one of them failed and deserves another try."""
    by_trajectory: dict[str, Rows] = defaultdict(list)
    for row in pq.ParquetFile(shard).read().to_pylist():
        by_trajectory[row["trajectory_id"]].append(row)
    settled = (rows for rows in by_trajectory.values() if all(r["value"] is not None for r in rows))
    return {rows[0]["scored_digest"]: rows for rows in settled}


def _count(name: str, shards: list[Path], draft: Draft) -> None:
    turns = pl.scan_parquet(shards, glob=False).drop_nulls("turn")
    statuses = turns.group_by("status").len().sort("status").collect()
    draft.counts |= {f"turns_{status}": count for status, count in statuses.iter_rows()}
    failures = turns.filter(pl.col("value").is_null()).select(pl.len(), pl.col("detail").first())
    failed, cause = failures.collect().row(0)
    if failed:
        draft.warn(
            f"The scorer {name} failed on {failed} turn(s), first with: {cause}. Those scores are "
            "null, and their trajectories get no weight from it."
        )
