"""The score stage: one artifact for each scorer, shard for shard with the sample."""

from collections import defaultdict
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq

from driftline import progress
from driftline.errors import DriftlineError
from driftline.hashing import digest
from driftline.scorers.base import Verifier
from driftline.scorers.scoring import score_trajectories, scored_digest
from driftline.stages import Context
from driftline.store.artifacts import Artifact, Draft, Rows, shard_path
from driftline.store.jobs import Job
from driftline.store.reuse import Reusable
from driftline.store.rows import read_tasks, read_trajectories


def job(context: Context, name: str) -> Job:
    recipe, inputs = context.recipe, context.inputs
    verifier, max_failure_rate = recipe.scorers[name], recipe.score.max_failure_rate

    def build(draft: Draft) -> None:
        shards = _score(name, verifier, inputs["tasks"], inputs["sample"], draft)
        _account(name, pl.scan_parquet(shards, glob=False), max_failure_rate, draft)

    spec = {"name": name, "scorer": verifier.identity()}
    return Job("score", 1, spec, build, inputs, digest(spec["scorer"]))


def _score(
    name: str, verifier: Verifier, tasks: Artifact, sample: Artifact, draft: Draft
) -> list[Path]:
    by_id = {task.task_id: task for task in read_tasks(tasks)}
    earlier = Reusable([draft.path, *draft.relatives], "scores", "scored_digest", _settled_scores)
    sources = sample.shards("trajectories")
    shards = [shard_path(draft.path, "scores", index) for index in range(len(sources))]
    with progress.bar(f"score {name}", len(shards), "shard") as bar:
        for index, source in enumerate(sources):
            if not draft.has_shard(index, "scores") or _has_failures(shards[index]):
                trajectories = read_trajectories(source)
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
    return shards


def _has_failures(shard: Path) -> bool:
    return bool(pq.ParquetFile(shard).read(["value"])["value"].null_count)


def _settled_scores(shard: Path) -> dict[str, Rows]:
    """The rows for each digest, unless one of them failed and deserves another try."""
    by_trajectory: dict[str, Rows] = defaultdict(list)
    for row in pq.ParquetFile(shard).read().to_pylist():
        by_trajectory[row["trajectory_id"]].append(row)
    settled = (rows for rows in by_trajectory.values() if all(r["value"] is not None for r in rows))
    return {rows[0]["scored_digest"]: rows for rows in settled}


def _account(name: str, scores: pl.LazyFrame, max_failure_rate: float, draft: Draft) -> None:
    statuses = scores.drop_nulls("turn").group_by("status").len().sort("status").collect()
    draft.counts |= {f"turns_{status}": count for status, count in statuses.iter_rows()}
    is_failure, trajectory = pl.col("value").is_null(), pl.col("trajectory_id")
    totals = scores.select(
        total=trajectory.n_unique(),
        failed=trajectory.filter(is_failure).n_unique(),
        cause=pl.col("detail").filter(is_failure).first(),
    )
    total, failed, cause = totals.collect().row(0)
    summary = f"The scorer {name} failed on {failed} of {total} trajectories, first with: {cause}."
    if failed > max_failure_rate * total:
        raise DriftlineError(
            f"{summary} The other scores are kept. Run again to retry the failures, or accept them "
            f"by raising score.max_failure_rate (now {max_failure_rate:g})."
        )
    if failed:
        draft.warn(f"{summary} Those scores are null, and give no weight.")
