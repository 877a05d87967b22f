"""The calculator recipe, as the benchmarks run it."""

from collections.abc import Callable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import driftline
from benchmarks.harness import Figures

Settings = Mapping[str, Any]

RECIPE = Path(str(resources.files("driftline") / "recipes" / "calculator.yaml"))
SETTINGS: Settings = {"tasks.validation": 0, "train.micro_batch_tokens": 1024}

_RATES = (1e-6, 3e-6)

# Given as the evaluation's own tasks, so that no run pays for sampling them.
_VALIDATION = {
    "evaluate.split": "validation",
    "evaluate.tasks": {
        "source": {"generator": "word_problems", "count": 60, "seed": 1},
        "system": "Do all arithmetic with the calculator, then answer with the number.",
    },
}
_TOKENS = "SELECT sum(len(token_ids))::BIGINT AS tokens_sampled FROM turns"


def tuned(on_validation: Callable[[float], Figures]) -> Figures:
    """The learning rate whose model solves most, from the same few runs for every method."""
    tried = {rate: on_validation(rate) for rate in _RATES}
    return {"rate": max(tried, key=lambda rate: tried[rate]["trained"]), "validation": tried}


def evaluated(settings: Settings, store: Path, *, is_tuning: bool) -> Figures:
    """The share solved before and after, on the validation tasks or else on the holdout."""
    settings = {**settings, **(_VALIDATION if is_tuning else {})}
    evaluation = driftline.run(RECIPE, overrides=settings, store=store).evaluation
    assert evaluation
    [figures] = evaluation.values()
    solved = {one: figures[one]["solved_by_turn"][-1] for one in ("reference", "trained")}
    return solved | {"gain": figures["gain"]}


def tokens(settings: Settings, store: Path) -> Figures:
    counts: Figures
    [counts] = driftline.sql(RECIPE, _TOKENS, overrides=settings, store=store).to_pylist()
    return counts
