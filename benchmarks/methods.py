"""What each method gains on the calculator recipe, and what that costs, on equal tuning budgets.

Every method trains once at each of two learning rates. Validation tasks choose one, and only that
model plays the holdout. The work stays in build/methods, so a stopped run goes on where it was.
"""

from pathlib import Path

import driftline
from benchmarks import calculator
from benchmarks.calculator import Settings
from benchmarks.harness import Figures
from driftline.core import progress

_STORE = Path("build/methods").absolute()
_METHODS = ("on_policy_sft", "sft", "mdpo", "dmpo", "oapl", "drift", "mkto", "nft")
_TASKS = 80


def run() -> Figures:
    return {method: _measure(method) for method in _METHODS}


def _measure(method: str) -> Figures:
    def settings(rate: float) -> Settings:
        own = {"tasks.limit": _TASKS, "train.method": method, "train.learning_rate": rate}
        return {**calculator.SETTINGS, **own}

    def played(rate: float, *, is_tuning: bool = False) -> Figures:
        figures = calculator.evaluated(settings(rate), _STORE, is_tuning=is_tuning)
        progress.say(f"  {method} at {rate}: {figures['trained']:.1%}")
        return figures

    tuning = calculator.tuned(lambda rate: played(rate, is_tuning=True))
    return tuning | played(tuning["rate"]) | _cost(method, settings(tuning["rate"]))


def _cost(method: str, settings: Settings) -> Figures:
    """Of one run. A sample or a reference pass that methods share counts in full for each."""
    comparison = driftline.compare(calculator.RECIPE, [method], overrides=settings, store=_STORE)
    [result] = comparison.results
    return calculator.tokens(settings, _STORE) | {
        "tokens_trained": result.tokens_trained,
        "sampling_seconds": result.sampling_seconds,
        "training_seconds": result.training_seconds,
    }
