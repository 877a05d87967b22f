"""Verdicts as a stage stores them, and what it does about those that failed."""

from collections.abc import Sequence
from typing import Any

from driftline.core.errors import DriftlineError
from driftline.scorers.base import Scorer, Verdicts
from driftline.scorers.cases import Case
from driftline.store.artifacts import Rows

_MOST_QUOTED = 300


def score_rows(scorer: Scorer, case: Case, verdicts: Verdicts) -> Rows:
    trajectory_id = case.trajectory.trajectory_id
    owner = {"trajectory_id": trajectory_id, "scored_digest": scorer.digest_of(case)}
    return [
        owner | {"turn": turn} | {name: storable(value) for name, value in vars(verdict).items()}
        for turn, verdict in verdicts.items()
    ]


def storable(value: Any) -> Any:
    """JSON, from a judge or from a reply, can spell half of a Unicode pair, and Parquet cannot."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def causes_of_failure(verdicts: Sequence[Verdicts]) -> list[str | None]:
    failures = ([one.detail for one in each.values() if one.value is None] for each in verdicts)
    return [details[0] for details in failures if details]


def summary_of_failures(
    name: str, causes: Sequence[str | None], total: int, limit: float
) -> str | None:
    """A warning, or above `limit`, an error. There is a cause for each trajectory that failed."""
    if not causes:
        return None
    # As a literal, since it may be a model's text.
    first = ascii((causes[0] or "no reason")[:_MOST_QUOTED])
    summary = (
        f"The scorer {name} failed on {len(causes)} of {total} trajectories, first with: {first}."
    )
    if len(causes) / total > limit:
        raise DriftlineError(
            f"{summary} All other work is kept. Run again to retry the failures, or accept them by "
            f"raising score.max_failure_rate (now {limit:g})."
        )
    return summary
