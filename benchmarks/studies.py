"""The shipped recipes on which benchmarks compare methods, and how a method is tuned on each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import driftline
from benchmarks.harness import Figures

Settings = Mapping[str, Any]

_TOKENS = "SELECT sum(len(token_ids))::BIGINT AS tokens_sampled FROM turns"


@dataclass(frozen=True)
class Study:
    name: str
    rates: tuple[float, ...]
    """The learning rates that every method tries. A tie goes to the first."""
    settings: Settings
    """Overrides for every run."""
    validation: Settings
    """Further overrides, which evaluate on the validation tasks."""

    @property
    def recipe(self) -> Path:
        return Path(str(resources.files("driftline") / "recipes" / f"{self.name}.yaml"))

    def tuned(self, on_validation: Callable[[float], Figures]) -> Figures:
        """The learning rate whose model solves most, and each rate's figures."""
        tried = {rate: on_validation(rate) for rate in self.rates}
        return {"rate": max(tried, key=lambda rate: tried[rate]["trained"]), "validation": tried}

    def evaluated(self, settings: Settings, store: Path, *, is_tuning: bool) -> Figures:
        """The share solved before and after, on the validation tasks or else on the holdout."""
        settings = {**settings, **(self.validation if is_tuning else {})}
        evaluation = driftline.run(self.recipe, overrides=settings, store=store).evaluation
        assert evaluation
        [figures] = evaluation.values()
        solved = {one: figures[one]["solved_by_turn"][-1] for one in ("reference", "trained")}
        return solved | {"gain": figures["gain"]}

    def tokens(self, settings: Settings, store: Path) -> Figures:
        counts: Figures
        [counts] = driftline.sql(self.recipe, _TOKENS, overrides=settings, store=store).to_pylist()
        return counts


CALCULATOR = Study(
    "calculator",
    rates=(1e-6, 3e-6),
    settings={"tasks.validation": 0, "train.micro_batch_tokens": 1024},
    validation={
        "evaluate.split": "validation",
        # Given as the evaluation's own tasks, so that no run pays for sampling them.
        "evaluate.tasks": {
            "source": {"generator": "word_problems", "count": 60, "seed": 1},
            "system": "Do all arithmetic with the calculator, then answer with the number.",
        },
    },
)
GAME = Study("guess", rates=(2e-5, 1e-4), settings={}, validation={"evaluate.split": "validation"})
