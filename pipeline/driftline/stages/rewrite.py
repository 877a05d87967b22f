"""The rewrite stage: makes the trajectories that training reads in place of the sample's."""

from collections import Counter
from contextlib import nullcontext
from functools import partial
from typing import Any

import polars as pl

from driftline.core.errors import BadInputError
from driftline.core.hashing import digest
from driftline.core.records import tokens_in
from driftline.core.tables import counted
from driftline.derive.outcomes import outcomes
from driftline.methods.datasets.imitation import Successes
from driftline.methods.rewrites import Original, Rewriter, Workbench
from driftline.models.chat import Chat
from driftline.scorers.cases import CaseReader
from driftline.scorers.judges.writer import writer_of
from driftline.scorers.results import usage_counts
from driftline.stages.shared.planning import Context, Planned, Round
from driftline.store.artifacts import Draft, shards_of
from driftline.store.batches import in_batches
from driftline.store.jobs import Job
from driftline.store.rows import scan, trajectory_tables, whole_scores


def plan(this: Round) -> Planned:
    if not this.recipe.rewriter:
        return {}
    inputs = this.recipe.dataset.inputs(this["tokenize"], this.inputs)
    return {"rewrite": this.add(job, inputs, policy=this.policy)}


def job(context: Context) -> Job:
    """The job's inputs are those of the method's data set."""
    recipe, rewriter, lookups = context.recipe, context.recipe.rewriter, context.store.lookups
    assert rewriter
    spec = rewriter.contents(lookups) | {
        "policy": context.policy.identity(),
        "passing": recipe.outcome_scorer.passing,
        "metric": recipe.metric.judgement(lookups) if writer_of(rewriter) else None,
    }
    build = partial(_build, context, rewriter)
    return Job("rewrite", 1, spec, build, context.inputs_and_policy, holds_model=True)


def _build(context: Context, rewriter: Rewriter, draft: Draft) -> None:
    recipe, rows, usage = context.recipe, _rows(context, rewriter), Counter[str]()
    dropped = {name: row["reason"] for name, row in rows.items() if row["reason"]}
    reader, counts = CaseReader.among(context.inputs.values()), Counter[str]()
    writer, limit = writer_of(rewriter), recipe.score.max_failure_rate
    with writer.writing(context.store, usage, limit) if writer else nullcontext() as write:
        tools = () if recipe.trajectories else recipe.sample.environment.tools()
        bench = Workbench(Chat.load(context.policy), tools, recipe.metric, write)
        for index, shard in enumerate(shards_of("trajectories", context.inputs.values())):
            originals, made = [], []
            for case in reader.of(shard):
                row = rows.get(case.trajectory.trajectory_id)
                if row and not row["reason"] and tokens_in(case.trajectory.turns):
                    originals.append(Original(case, row["passes"], row["detail"]))
                elif row and not row["reason"]:
                    made.append(case.trajectory)  # the template refused it, which training reports
            for one, new in zip(originals, rewriter.rewrite(originals, bench), strict=True):
                if isinstance(new, str):
                    dropped[one.case.trajectory.trajectory_id] = new
                else:
                    made.append(new)
                    before = tokens_in(one.case.trajectory.turns)
                    counts.update(tokens_before=before, tokens=tokens_in(new.turns))
            counts["rewritten"] += len(made)
            tables = trajectory_tables(((digest(t.task_id), [t]) for t in made), context.round)
            draft.write_shard(
                index, {f"rewritten_{t}": tables[t] for t in ("turns", "trajectories")}
            )
    if not counts["rewritten"]:
        raise BadInputError(
            f"No trajectory is left after `rewrite`: {counted(Counter(dropped.values()))}. Sample "
            "more, or see what each reason means in docs/rewriting.md."
        )
    draft.counts |= counts | Counter(usage_counts(usage, "writer"))
    draft.write_dropped("rewrite", dropped.items())
    draft.count_dropped()


def _rows(context: Context, rewriter: Rewriter) -> dict[str, dict[str, Any]]:
    """By trajectory: whether it `passes`, its score's `detail`, and any `reason` to drop it."""
    recipe, inputs = context.recipe, context.inputs
    data, passing = recipe.dataset, recipe.outcome_scorer.passing
    if isinstance(data, Successes):
        splits = scan("tasks", inputs).select("task_id", "split")
        wholes = whole_scores(inputs)
        rows = in_batches(outcomes, inputs).lazy().join(splits, on="task_id", maintain_order="left")
        rows = rows.select(
            "trajectory_id", passes=pl.col("score") >= passing, reason=rewriter.drop_reason(passing)
        ).join(wholes.select("trajectory_id", "detail"), on="trajectory_id", maintain_order="left")
    else:
        names = data.pieces(inputs).select("trajectory_id").unique(maintain_order=True)
        rows = names.with_columns(passes=True, reason=None, detail=None)
    return rows.collect().rows_by_key("trajectory_id", named=True, unique=True)
