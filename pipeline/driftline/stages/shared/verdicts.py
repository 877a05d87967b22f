"""What follows from a corrected verifier: stored samples are scored again, and none is resampled.

An environment may have acted on the old verdicts. Those dialogues stay as they were played.
"""

from collections.abc import Callable
from dataclasses import replace

import polars as pl

from driftline.core.records import DEMONSTRATION
from driftline.environments import Environment, verifier_of
from driftline.scorers.base import Scorer, Verifier
from driftline.store.jobs import Job
from driftline.store.lookups import Lookups


def versioned(job: Job, scorer: Scorer, settle: Callable[[Job], Job] = lambda job: job) -> Job:
    """The job at the scorer's `verdicts_version`, superseding its forms at the earlier ones."""
    current = settle(job)
    for version in range(2, scorer.verdicts_version + 1):
        mark = {"verdicts_version": version}
        family = job.family and {**job.family, **mark}
        later = replace(job, spec={**job.spec, **mark}, family=family)
        current = replace(settle(later), supersedes=current)
    return current


def steers(environment: Environment, scorer: Scorer, lookups: Lookups) -> bool:
    """Whether the environment ends a dialogue as solved at the first turn that this one passes."""
    own = verifier_of(environment)
    if environment.is_users_own or not isinstance(own, Verifier):
        return False
    ours, theirs = ({**one.contents(lookups), "per": one.passing} for one in (own, scorer))
    return ours == theirs


def count_changed(verdicts: pl.LazyFrame, trajectories: pl.LazyFrame) -> int:
    """How many dialogues would have ended otherwise, given each `turn` and whether it `passes`."""
    passes, ending = pl.col("passes"), pl.col("end_reason")
    is_early = pl.col("turn").fill_null(pl.col("n_turns")) < pl.col("n_turns")
    played = trajectories.select("trajectory_id", "n_turns", "end_reason")
    rows = verdicts.join(played.filter(ending != DEMONSTRATION), on="trajectory_id")
    changed = rows.filter(pl.when(is_early).then(passes).otherwise(passes != (ending == "solved")))
    return int(
        changed.select(pl.col("trajectory_id").n_unique()).collect(engine="streaming").item()
    )


def changed_text(changed: int, total: int) -> str:
    return (
        f"Today's verdicts would have changed {changed} of {total} stored dialogues: the "
        "environment acted on others, before the verifier was corrected or when it timed out."
    )
