"""DRIFT beside TRL's GRPOTrainer, on the quickstart's tasks and in the same wall-clock time.

Each learning rate is chosen with the first seed, on tasks that are in none of the splits. The
held-out tasks then give first-attempt accuracy. DRIFT also runs without thinning.
"""

import asyncio
import tempfile
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any

import driftline
from benchmarks import quickstart
from benchmarks.harness import Figures, apart, run_module, timed
from driftline.core import progress
from driftline.core.records import Task
from driftline.distributed.process import keep_freed_memory
from driftline.rollouts.shards import Rollouts

_SEEDS = (0, 1, 2)
_RATES = {"drift": (2.5e-5, 5e-5, 1e-4), "grpo": (1e-5, 2e-5, 4e-5)}
_ATTEMPTS = 2


class _Trials:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.budgets: dict[int, float] = {}
        """By seed, the seconds from the tasks to DRIFT's first model."""
        self.grpo_runs: dict[str, Any] = {}
        self.model = cache(self._model)

    def _model(self, method: str, seed: int, rate: float) -> Path:
        if method == "grpo":
            return self._grpo(seed, rate)
        settings = {"seed": seed, "train.learning_rate": rate}
        settings |= {"train.thinning": 0} if method == "drift_unthinned" else {}
        store = self._folder / f"store-{seed}"
        with timed() as figures:
            result = driftline.run(
                quickstart.RECIPE, until="train", overrides=settings, store=store
            )
        self.budgets.setdefault(seed, figures["seconds"])
        assert result.model
        return result.model

    def _grpo(self, seed: int, rate: float) -> Path:
        folder = self._folder / f"grpo-{seed}-{rate}"
        with timed() as figures:
            printed = run_module("benchmarks.stock_grpo", folder, seed, rate, self.budgets[seed])
        self.grpo_runs[folder.name] = figures | {"steps": int(printed.split()[-1])}
        return folder


def run() -> Figures:
    known = quickstart.tasks_of(quickstart.project({}))
    more = quickstart.tasks_of(quickstart.project({"tasks.source.count": 345}))
    tuning, held_out = (
        [t for t in more if t not in known],
        [t for t in known if t.split == "holdout"],
    )
    with tempfile.TemporaryDirectory(dir="build") as folder:
        trials = _Trials(Path(folder).absolute())

        def accuracy(tasks: list[Task], *trial: Any) -> float:
            found = apart(partial(_first_attempts, trials.model(*trial) if trial else None, tasks))
            progress.say(f"  {trial or 'reference'} on {len(tasks)} tasks: {found:.1%}")
            return found

        tried = {
            method: {rate: accuracy(tuning, method, _SEEDS[0], rate) for rate in rates}
            for method, rates in _RATES.items()
        }
        best = {method: max(found, key=found.__getitem__) for method, found in tried.items()}
        best["drift_unthinned"] = best["drift"]
        results = {
            m: [accuracy(held_out, m, seed, rate) for seed in _SEEDS] for m, rate in best.items()
        }
        return {
            "held_out": {"reference": accuracy(held_out), **results},
            "learning_rates": best,
            "tuning": tried,
            "drift_seconds": trials.budgets,
            "grpo_runs": trials.grpo_runs,
        }


def _first_attempts(model: Path | None, tasks: list[Task]) -> float:
    keep_freed_memory()
    once = {"sample.environment.max_turns": 1, "sample.per_task": _ATTEMPTS}
    project = quickstart.project(once | ({"policy.model": str(model)} if model else {}))
    sample = project.recipe.sample
    spec, lookups = sample.rollout_spec(), project.store.lookups
    rollouts = Rollouts("", project.pin_policy(), sample.sampler, spec, (), 1, lookups)

    async def play() -> float:
        async with rollouts.started() as runner:
            groups = (await rollouts.play(runner, dict.fromkeys(tasks, _ATTEMPTS))).groups
        return fmean(one.end_reason == "solved" for group in groups for one in group)

    return asyncio.run(play())
