"""Converts verdicts to stored rows, and turns scoring failures into a warning or an error."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from driftline.core.errors import DriftlineError
from driftline.core.failures import limit_failures
from driftline.scorers.base import Scorer, Scoring, Verdicts
from driftline.scorers.cases import Case
from driftline.store.artifacts import Rows


def score_rows(scorer: Scorer, case: Case, verdicts: Verdicts) -> Rows:
    trajectory_id = case.trajectory.trajectory_id
    owner = {"trajectory_id": trajectory_id, "scored_digest": scorer.digest_of(case)}
    return [
        owner | {"turn": turn} | {name: storable(value) for name, value in vars(verdict).items()}
        for turn, verdict in verdicts.items()
    ]


def score_table(scorer: Scorer, name: str, results: Iterable[tuple[Case, Verdicts]]) -> Rows:
    """The rows of `scores` for the scorer that the recipe calls `name`."""
    return [row | {"scorer": name} for one in results for row in score_rows(scorer, *one)]


def storable(value: Any) -> Any:
    """Escapes lone surrogates, which a model's JSON can contain and Parquet cannot store."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def usage_counts(usage: Mapping[str, int], role: str = "judge") -> dict[str, int]:
    """A model's usage, as it is named in the counts of a stage that does more than ask it."""
    return {f"{role}_{name}": count for name, count in usage.items()}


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
    limit_failures(f"The scorer {name}", causes, sum(sizes), limit, error)
