"""On-policy SFT beside TRL's GRPOTrainer on the calculator recipe, by seconds and sampled tokens.

Each side trains on the same tasks once at each of two learning rates, and validation tasks choose
one. The models stay in build/race with their costs, so a stopped run goes on where it was.
"""

import json
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import driftline
from benchmarks import race_plot
from benchmarks.harness import Figures, run_module, timed
from benchmarks.studies import CALCULATOR
from driftline.core import progress

_FOLDER = Path("build/race").absolute()
_TASKS = (20, 40)
"""A point of each curve comes after this many tasks. The rates are compared at the last."""
_ALL_TASKS = 160
"""The recipe's own size, which only our side reaches within GRPO's time."""


def run() -> Figures:
    ours, grpo = _curve(_ours, (*_TASKS, _ALL_TASKS)), _curve(_grpo, _TASKS)
    curves = {"Driftline, on-policy SFT": ours["points"], "TRL, GRPO": grpo["points"]}
    race_plot.draw(curves, _FOLDER.with_suffix(".svg"))
    return {"on_policy_sft": ours, "grpo": grpo}


def _curve(train: Callable[[float, int], Figures], sizes: Sequence[int]) -> Figures:
    def point(rate: float, tasks: int, *, is_tuning: bool = False) -> Figures:
        cost = train(rate, tasks)
        settings = {**CALCULATOR.settings, "evaluate.model": cost.pop("model")}
        figures = CALCULATOR.evaluated(settings, _FOLDER / "store", is_tuning=is_tuning)
        progress.say(f"  rate {rate}, {tasks} tasks: {figures['trained']:.1%}, for {cost}")
        return {"tasks": tasks, **cost, **figures}

    tuning = CALCULATOR.tuned(lambda rate: point(rate, _TASKS[-1], is_tuning=True))
    return tuning | {"points": [point(tuning["rate"], tasks) for tasks in sizes]}


def _ours(rate: float, tasks: int) -> Figures:
    """The rate falls over a run, so each point is a run of its own, from an empty store."""
    recipe, store = CALCULATOR.recipe, _FOLDER / f"ours-{rate}-{tasks}"
    settings = {
        **CALCULATOR.settings,
        "tasks.limit": tasks,
        "train.method": "on_policy_sft",
        "train.learning_rate": rate,
    }
    if not (cost := store / "cost.json").exists():
        shutil.rmtree(store, ignore_errors=True)
        changes = [f"--set={key}={value}" for key, value in settings.items()]
        with timed() as figures:
            run_module("driftline", "run", recipe, "--until=train", "--store", store, *changes)
        cost.write_text(json.dumps(figures | CALCULATOR.tokens(settings, store)))
    model = driftline.run(recipe, until="train", overrides=settings, store=store).model
    return {"model": str(model), **json.loads(cost.read_bytes())}


def _grpo(rate: float, tasks: int) -> Figures:
    """The rate is constant, so the points are checkpoints of one run."""
    folder = _FOLDER / f"grpo-{rate}"
    if not (folder / str(_TASKS[-1]) / "cost.json").exists():
        progress.say(run_module("benchmarks.stock_grpo_tools", folder, rate, *_TASKS))
    model = folder / str(tasks)
    return {"model": str(model), **json.loads((model / "cost.json").read_bytes())}
