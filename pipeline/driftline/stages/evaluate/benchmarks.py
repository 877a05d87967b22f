"""The jobs that run lm-eval's tasks on each model of an evaluation, and their paired results."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import polars as pl

from driftline.derive.metrics import MODELS, paired_interval
from driftline.models.benchmarks import BenchmarkSpec
from driftline.models.policy import Policy
from driftline.stages.evaluate.attempts import policies
from driftline.stages.shared.planning import Context
from driftline.store.artifacts import Draft
from driftline.store.jobs import Job
from driftline.store.rows import scan

_DOCUMENT = ("task", "doc_id", "doc_hash")


def jobs(context: Context) -> dict[str, Job]:
    """One for each benchmark and model, so that the reference's serve every later model."""
    return {
        _input(benchmark, model): _job(context, benchmark, policy)
        for benchmark in _due(context)
        for model, policy in policies(context).items()
    }


def _due(context: Context) -> tuple[BenchmarkSpec, ...]:
    return context.recipe.evaluate.benchmarks if context.is_last else ()


def _input(benchmark: BenchmarkSpec, model: str) -> str:
    return f"benchmark {benchmark.name}/{model}"


def _job(context: Context, benchmark: BenchmarkSpec, policy: Policy) -> Job:
    spec = {"benchmark": benchmark.contents(context.store.lookups), "policy": policy.identity()}
    build = partial(_build, benchmark, policy)
    return Job("benchmark", 1, spec, build, policy.inputs, holds_model=True)


def _build(benchmark: BenchmarkSpec, policy: Policy, draft: Draft) -> None:
    rows = benchmark.run(policy)
    draft.write_shard(0, {"benchmarks": rows})
    draft.counts["documents"] = len(
        {(row["task"], row["doc_id"]) for row in rows if row["doc_hash"]}
    )


def compare(context: Context, draft: Draft) -> dict[str, dict[str, Any]]:
    """Stores both models' rows. Returns the figures of each benchmark, by metric."""
    figures, tables = {}, list[pl.DataFrame]()
    for benchmark in _due(context):
        sides = {
            model: scan("benchmarks", {"": context.inputs[_input(benchmark, model)]})
            .with_columns(model=pl.lit(model), benchmark=pl.lit(benchmark.name))
            .collect()
            for model in MODELS
        }
        figures[benchmark.name] = {
            metric: _figures({model: rows.filter(metric=metric) for model, rows in sides.items()})
            for metric in sides["trained"]["metric"].unique(maintain_order=True)
        }
        if not all(one["is_paired"] for one in figures[benchmark.name].values()):
            stale = context.inputs[_input(benchmark, "reference")].path
            draft.warn(
                f"The two models met different documents of {benchmark.name}, so its data or "
                f"lm-eval changed between their runs. Delete {stale} and run again."
            )
        tables += sides.values()
    if tables:
        draft.write_shard(0, {"benchmarks": pl.concat(tables).to_arrow()})
    return figures


def _figures(sides: Mapping[str, pl.DataFrame]) -> dict[str, Any]:
    """A metric that is no mean over documents, such as a perplexity, gets no interval."""
    old, new = sides["reference"], sides["trained"]
    both = new.join(old, on=_DOCUMENT, suffix="_before", nulls_equal=True, maintain_order="left")
    changes = (both["value"] - both["value_before"]).to_numpy()
    return {
        **{model: rows["value"].mean() for model, rows in sides.items()},
        "change": None if new["doc_id"].has_nulls() else paired_interval(changes),
        "higher_is_better": new["higher_is_better"][0],
        "is_paired": both.height == old.height == new.height,
    }
