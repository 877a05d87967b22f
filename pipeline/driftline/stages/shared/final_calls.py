"""Gives new keys to scores of episodes that end on a call, which version 0.1 scored as 0."""

from collections.abc import Iterable

import polars as pl

from driftline.core.records import IMPORTED, LIMITS
from driftline.stages.shared.planning import Context
from driftline.store.artifacts import Artifact
from driftline.store.rows import scan


def correction(context: Context, samples: Iterable[Artifact]) -> dict[str, bool]:
    """What to add to a job's spec. Only a user's own environment could end an episode so."""
    recipe, holds = context.recipe, context.store.lookups.holds
    environments = recipe.sample.environment, recipe.evaluate.environment

    def has_any(sample: Artifact) -> bool:
        question = "ends on calls", sample.manifest.digest
        return bool(sample.shards("turns")) and holds(question, lambda: _ends_on_calls(sample))

    is_possible = recipe.release or any(one and one.is_users_own for one in environments)
    return {"scores_final_calls": True} if is_possible and any(map(has_any, samples)) else {}


def _ends_on_calls(sample: Artifact) -> bool:
    ended = scan("trajectories", {"": sample}).filter(
        ~pl.col("end_reason").is_in([*LIMITS, IMPORTED])
    )
    calls = scan("turns", {"": sample}).filter(pl.col("tool_status") != "not_run")
    last = ended.select("trajectory_id", turn="n_turns")
    found = calls.select("trajectory_id", "turn").join(last, on=["trajectory_id", "turn"])
    return not found.head(1).collect(engine="streaming").is_empty()
