"""What each method gains on the calculator and in the game, and its cost, on equal tuning budgets.

Every method trains once at each of two learning rates. Validation tasks choose one, and only that
model plays the holdout. The work stays in build/methods, so a stopped run goes on where it was.
"""

from pathlib import Path

import driftline
from benchmarks.harness import Figures
from benchmarks.studies import CALCULATOR, GAME, Settings, Study
from driftline.core import progress

_STORE = Path("build/methods").absolute()


def on_the_calculator() -> Figures:
    methods = ("on_policy_sft", "sft", "mdpo", "dmpo", "oapl", "drift", "mkto", "nft")
    return {one: _measure(CALCULATOR, {"tasks.limit": 80, "train.method": one}) for one in methods}


def in_the_game() -> Figures:
    methods = ("awr", "sft", "nft", "on_policy_sft")
    return {one: _measure(GAME, {"train.method": one}) for one in methods}


def _measure(study: Study, own: Settings) -> Figures:
    def settings(rate: float) -> Settings:
        return {**study.settings, **own, "train.learning_rate": rate}

    def played(rate: float, *, is_tuning: bool = False) -> Figures:
        figures = study.evaluated(settings(rate), _STORE, is_tuning=is_tuning)
        progress.say(f"  {own['train.method']} at {rate}: {figures['trained']:.1%}")
        return figures

    tuning = study.tuned(lambda rate: played(rate, is_tuning=True))
    return tuning | played(tuning["rate"]) | _cost(study, settings(tuning["rate"]))


def _cost(study: Study, settings: Settings) -> Figures:
    """Of one run. A sample or a reference pass that methods share counts in full for each."""
    methods = [settings["train.method"]]
    [result] = driftline.compare(study.recipe, methods, overrides=settings, store=_STORE).results
    return study.tokens(settings, _STORE) | {
        "tokens_trained": result.tokens_trained,
        "sampling_seconds": result.sampling_seconds,
        "training_seconds": result.training_seconds,
    }
