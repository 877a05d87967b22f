"""How many failures of a scorer, an environment or a writer a stage accepts."""

from collections.abc import Sequence

from driftline.core.errors import DriftlineError

_MAX_QUOTED = 800
"""Enough for an instance's error and its last output, which ends with the exception."""


def limit_failures(
    who: str,
    causes: Sequence[str | None],
    total: int,
    limit: float,
    error: type[DriftlineError] = DriftlineError,
    things: str = "trajectories",
) -> str | None:
    """A sentence on the failures, if there are any. Raises if their share exceeds `limit`."""
    if not causes:
        return None
    # As a literal, since it may be a model's text.
    first = ascii((causes[0] or "no reason")[:_MAX_QUOTED])
    summary = f"{who} failed on {len(causes)} of {total} {things}, first with: {first}."
    if len(causes) / total > limit:  # 0.29 * 100 is less than 29
        raise error(
            f"{summary} All other work is kept. Run again to retry the failures, or accept them by "
            f"raising score.max_failure_rate (now {limit:g})."
        )
    return summary
