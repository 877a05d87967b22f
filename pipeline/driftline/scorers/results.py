"""Converts verdicts to stored rows, and turns scoring failures into a warning or an error."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from driftline.core.errors import DriftlineError
from driftline.scorers.base import Scorer, Scoring, Verdicts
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


def judge_counts(usage: Mapping[str, int]) -> dict[str, int]:
    """A scorer's usage, as it is named in the counts of a stage that does more than score."""
    return {f"judge_{name}": count for name, count in usage.items()}


@contextmanager
def limiting_failures(
    scoring: Scoring, name: str, limit: float, error: type[DriftlineError] = DriftlineError
) -> Iterator[Callable[[Sequence[Case]], list[Verdicts]]]:
    """Yields a function that scores cases. On exit, raises if over `limit` of all cases failed."""
    causes, sizes = list[str | None](), list[int]()

    def score(cases: Sequence[Case]) -> list[Verdicts]:
        sizes.append(len(cases))  # several threads may call this
        verdicts = scoring(cases).verdicts
        failures = ([v.detail for v in each.values() if v.value is None] for each in verdicts)
        causes.extend(details[0] for details in failures if details)
        return verdicts

    yield score
    summary_of_failures(name, causes, sum(sizes), limit, error)


def summary_of_failures(
    name: str,
    causes: Sequence[str | None],
    total: int,
    limit: float,
    error: type[DriftlineError] = DriftlineError,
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
        raise error(
            f"{summary} All other work is kept. Run again to retry the failures, or accept them by "
            f"raising score.max_failure_rate (now {limit:g})."
        )
    return summary
