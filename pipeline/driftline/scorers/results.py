"""Converts verdicts to stored rows, and turns scoring failures into a warning or an error."""

from collections.abc import Sequence
from typing import Any

from driftline.core.errors import DriftlineError
from driftline.scorers.base import Scorer, Verdicts
from driftline.scorers.cases import Case
from driftline.store.artifacts import Rows

_MAX_QUOTED = 300


def score_rows(scorer: Scorer, case: Case, verdicts: Verdicts) -> Rows:
    trajectory_id = case.trajectory.trajectory_id
    owner = {"trajectory_id": trajectory_id, "scored_digest": scorer.digest_of(case)}
    return [
        owner | {"turn": turn} | {name: storable(value) for name, value in vars(verdict).items()}
        for turn, verdict in verdicts.items()
    ]


def storable(value: Any) -> Any:
    """Escapes lone surrogates, which a model's JSON can contain and Parquet cannot store."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def causes_of_failure(verdicts: Sequence[Verdicts]) -> list[str | None]:
    failures = ([one.detail for one in each.values() if one.value is None] for each in verdicts)
    return [details[0] for details in failures if details]


def summary_of_failures(
    name: str, causes: Sequence[str | None], total: int, limit: float
) -> str | None:
    """Returns a warning about failed trajectories, or raises if their share exceeds `limit`."""
    if not causes:
        return None
    # As a literal, since it may be a model's text.
    first = ascii((causes[0] or "no reason")[:_MAX_QUOTED])
    summary = (
        f"The scorer {name} failed on {len(causes)} of {total} trajectories, first with: {first}."
    )
    if len(causes) / total > limit:
        raise DriftlineError(
            f"{summary} All other work is kept. Run again to retry the failures, or accept them by "
            f"raising score.max_failure_rate (now {limit:g})."
        )
    return summary
