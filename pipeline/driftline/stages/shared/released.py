"""The stages of a recipe whose trajectories come from a release. They copy what it holds."""

from collections import Counter
from dataclasses import replace
from functools import partial

import polars as pl

from driftline.core.logs import Log
from driftline.core.records import by_split
from driftline.models.samplers.teacher import teacher_of
from driftline.recipe.sections import Recipe
from driftline.scorers.cases import CaseReader
from driftline.stages.shared.planning import Context, MakeJob
from driftline.store.artifacts import Artifact, Draft, lists_table
from driftline.store.jobs import Job
from driftline.store.lineage import steps_of
from driftline.store.rows import log_row, scan, whole_scores

_DROPPED_IN = {
    "weights": "weigh",
    "advantages": "credit",
    "pairs": "pair",
    "labels": "label",
    "groups": "group",
}


def tasks_job(release: Artifact) -> Job:
    """The release's trajectories become logs, whose rewards are the scores that decided success."""

    def build(draft: Draft) -> None:
        _copy(release, draft, "tasks", "task_columns")
        reader, tools = CaseReader(release), release.manifest.spec["tools"]
        rewards = _rewards(release)
        for index, shard in enumerate(release.shards("trajectories")):
            logs = []
            for case in reader.of(shard):
                name, task = case.trajectory.trajectory_id, case.task
                messages = case.as_log_messages(has_tools=bool(tools))
                log = case.log or Log(name, task.task_id, messages, tools, columns=task.columns)
                logs.append(replace(log, reward=rewards.get(name, log.reward)))
            draft.write_shard(index, {"logs": list(map(log_row, logs))})
        counts, splits = release.manifest.counts, Counter(t.split for t in reader.tasks.values())
        draft.counts |= {"rows": counts["trajectories"]}
        draft.counts |= by_split(splits)
        draft.counts |= {
            "logs": counts["trajectories"],
            "given_rewards": sum(reward is not None for reward in rewards.values()),
            "given_pairs": counts.get("pairs", 0),
            "given_labels": counts.get("labels", 0),
            "given_answers": 0,  # so a set that was released unscored is imitated, as it was
        }

    spec = {"trajectories": {"source": {"release": release.manifest.key}}}
    return Job("tasks", 1, spec, build, {"source": release})


def sample_job(release: Artifact, context: Context) -> Job:
    def build(draft: Draft) -> None:
        _copy(release, draft, "trajectories", "turns", "branches")
        for index, shard in enumerate(
            release.shards("trajectories") if release.shards("steps") else ()
        ):
            # A release renumbers its shards, and a reader looks for steps under the same number.
            names = pl.scan_parquet(shard, glob=False).select("trajectory_id")
            own = scan("steps", {"": release}).join(
                names, on="trajectory_id", how="semi", maintain_order="left"
            )
            draft.write_shard(index, {"steps": own.collect().to_arrow()})
        counts = release.manifest.counts
        draft.counts |= {"imported": counts["trajectories"], "turns": counts["turns"]}

    samples = [step.spec for step in steps_of(release) if step.stage == "sample"]
    policies = [spec["policy"] for spec in samples if "policy" in spec and not teacher_of(spec)]
    policies += [policy for spec in samples for policy in spec.get("sampled_by", ())]
    spec = {"imported": True, "sampled_by": policies}
    return Job("sample", 1, spec, build, {**context.inputs, "release": release})


def table_or(make: MakeJob, recipe: Recipe, table: str, is_wanted: bool) -> MakeJob:
    """Takes a release's own table instead of making one, where it is wanted and there is one."""
    if (release := recipe.release) and not recipe.filter and is_wanted and release.shards(table):
        return partial(_table_job, release, table)
    return make


def _table_job(release: Artifact, table: str, context: Context) -> Job:
    origin = next(m for m in steps_of(release) if lists_table(m, table))

    def build(draft: Draft) -> None:
        _copy(release, draft, table)
        dropped = release.read("dropped").to_pylist() if release.shards("dropped") else []
        draft.write_shard(0, {"dropped": [r for r in dropped if r["stage"] == _DROPPED_IN[table]]})
        draft.counts |= origin.counts
        draft.details |= origin.details

    spec = {name: value for name, value in origin.spec.items() if name != "version"}
    inputs = {**context.inputs, "release": release}
    return Job(origin.stage, 1, spec | {"released": table}, build, inputs)


def _rewards(release: Artifact) -> dict[str, float | None]:
    if not release.shards("scores"):
        return {}
    scorer = release.manifest.spec["scorer"]
    whole = whole_scores({"": release}).filter(scorer=scorer)
    return dict(whole.select("trajectory_id", "value").collect().iter_rows())


def _copy(release: Artifact, draft: Draft, *tables: str) -> None:
    for table in tables:
        for index, shard in enumerate(release.shards(table)):
            draft.copy_shard(index, table, shard)
