"""The credit stage: scores become an advantage and a weight for each turn."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from pathlib import Path

import polars as pl

from driftline.core.hashing import digest
from driftline.core.records import Verdict
from driftline.derive.credit import Rollout
from driftline.derive.credit.weights import advantage_rows, node_names
from driftline.derive.reward import Reward, as_earned, is_overruled, returns, worst_values
from driftline.scorers.cases import Case, CaseReader, grouped_by_task
from driftline.stages.shared import released
from driftline.stages.shared.planning import Context, Planned, Round
from driftline.store.artifacts import Draft, Rows, shard_beside
from driftline.store.jobs import Job
from driftline.store.rows import scan, scan_shards

_Scores = dict[str, dict[int | None, Verdict]]


def plan(this: Round) -> Planned:
    recipe = this.recipe
    if not (recipe.uses_credit or recipe.credit.model_fields_set or recipe.pair.reads_advantages):
        return {}
    inputs = {"sample": this.samples["sample"]} | this.scores(recipe.scorers)
    make = released.table_or(job, recipe, "advantages", not recipe.has_its_own_credit)
    return {"credit": this.add(make, inputs, needed=recipe.uses_credit)}


def job(context: Context) -> Job:
    """The job's inputs are the tasks, and the sample with all its scores."""
    recipe = context.recipe
    spec = recipe.resolved_credit.identity() | {"reward": recipe.resolved_reward.identity()}
    usual = Job("credit", 1, spec, partial(_build, context), context.inputs)
    # An artifact without this count is from a version that rewarded such turns.
    return context.store.rekey_if_wrong(usual, "overruled_turns", lambda _: _overruled(context) > 0)


def _overruled(context: Context) -> int:
    counted = scan("scores", context.inputs).select(is_overruled().sum())
    return int(counted.collect(engine="streaming").item())


def _build(context: Context, draft: Draft) -> None:
    recipe, inputs = context.recipe, context.inputs
    spec, reward = recipe.resolved_credit, recipe.resolved_reward
    assert spec.rule
    read = recipe.scorers if spec.rule.is_users_own else [reward.outcome, *spec.rule.reads()]
    worst = worst_values(scan("scores", inputs), reward)
    scored = [artifact.path for artifact in inputs.values() if artifact.has("scores")]
    counts: Counter[str] = Counter()
    reader = CaseReader.among(inputs.values())
    for index, shard in enumerate(inputs["sample"].shards("trajectories")):
        rows: Rows = []
        dropped: dict[str, str] = {}
        for task_id, group, is_solved in _groups(shard, reader, scored, reward, worst, read):
            known = {name: rollout for name, rollout in group.items() if rollout}
            dropped |= {name: "failed_score" for name in group if name not in known}
            if spec.drop_unsolved and not is_solved:
                dropped |= dict.fromkeys(known, "never_solved")
            elif known:
                rows += advantage_rows(spec, task_id, known)
                counts["credited"] += len(known)
                counts.update(spec.rule.counts(list(known.values())))
        counts.update(f"turns_{row['reason'] or 'weighted'}" for row in rows)
        draft.write_shard(index, {"advantages": rows})
        draft.write_dropped("credit", dropped.items(), index)
    draft.counts |= counts
    draft.count_dropped()
    training = scan("tasks", inputs).filter(split="train").select("task_id")
    advantages = scan_shards(draft.path, "advantages").join(training, on="task_id")
    signal = advantages.select((pl.col("advantage") != 0).sum()).collect().item()
    draft.details |= {"turns_with_an_advantage": signal, "overruled_turns": _overruled(context)}


def _groups(
    shard: Path,
    reader: CaseReader,
    scored: list[Path],
    reward: Reward,
    worst: Mapping[str, float | None],
    read: Collection[str],
) -> Iterator[tuple[str, dict[str, Rollout | None], bool]]:
    """Each task, its rollouts with None where a score failed, and whether any solved it."""
    table = pl.read_parquet([shard_beside(shard, "scores", path) for path in scored], glob=False)
    turns = pl.scan_parquet(shard_beside(shard, "turns"), glob=False)
    totals = returns(table.lazy(), turns, reward, worst).collect()
    results = totals.rows_by_key("trajectory_id", named=True, unique=True)
    scores: dict[str, _Scores] = defaultdict(lambda: defaultdict(dict))
    for row in as_earned(table.lazy(), worst).collect().iter_rows(named=True):
        verdict = Verdict(row["value"], row["status"], row["answer"], row["detail"])
        scores[row["trajectory_id"]][row["scorer"]][row["turn"]] = verdict

    def rollout(case: Case, nodes: Mapping[str, list[str]]) -> Rollout | None:
        one, name = case.trajectory, case.trajectory.trajectory_id
        own, total = dict(scores[name]), results[name]["total_return"]
        if total is None or any(v.value is None for scorer in read for v in own[scorer].values()):
            return None
        opening = digest(one.messages[: case.places[0]]) if case.log else None
        return Rollout(one.turns, nodes[name], own, reward.outcome, total, opening, one.steps)

    for task_id, cases in grouped_by_task(reader.of(shard)).items():
        nodes = node_names([case.trajectory for case in cases])
        group = {case.trajectory.trajectory_id: rollout(case, nodes) for case in cases}
        yield task_id, group, any(results[name]["solved"] for name in group if group[name])
