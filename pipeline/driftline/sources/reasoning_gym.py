"""Task rows from Reasoning Gym, each with all that its scorer will need."""

import ast
import json
from collections.abc import Iterator, Mapping
from typing import Any

from driftline.core.errors import BadInputError, one_line, require_known

MAX_COUNT = 10**6
"""The library makes item i from seed + i, so our seeds are this far apart and share no item."""


def reasoning_gym_rows(
    dataset: str, count: int, seed: int, options: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    from reasoning_gym.factory import DATASETS, create_dataset

    require_known("Reasoning Gym data set", dataset, DATASETS)
    try:
        entries = create_dataset(dataset, size=count, seed=seed * MAX_COUNT, **options)
    except (TypeError, ValueError, AssertionError) as error:
        raise BadInputError(
            f"Reasoning Gym's {dataset} refuses its `options` ({one_line(error)})."
        ) from error
    for entry in entries:
        # Some puzzles have many answers, and only their scorer can tell one.
        gold = {} if entry["answer"] is None else {"answer": str(entry["answer"])}
        scoring = {"dataset": dataset, "options": dict(options), "entry": _as_literal(entry)}
        yield {"question": entry["question"], **gold, **scoring}


def _as_literal(entry: Mapping[str, Any]) -> str:
    """A Python literal. JSON would turn tuples into lists, which some scorers then find unequal."""
    try:
        return repr(ast.literal_eval(repr(entry)))
    except (ValueError, SyntaxError):
        return repr(json.loads(json.dumps(entry, default=str)))
