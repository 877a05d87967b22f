"""Simulates schedules of retraining, to measure how often the gate promotes.

The decisions are the gate's own. Only the models are simulated, as chances of solving each task.
"""

import argparse
from functools import partial

import numpy as np

from driftline.core.tables import aligned, percent
from driftline.derive.metrics import paired_interval
from driftline.derive.significance import CYCLES, p_value
from driftline.recipe.retraining import RetrainSpec
from driftline.releases.retraining import gate

TASKS = 300
GAIN = 0.1
WORLDS = {
    "tasks of mixed difficulty": (0.5, True),
    "every task a coin flip": (None, True),
    "mixed difficulty, greedy": (0.5, False),
}
"""The shape of the Beta distribution of the tasks' chances, and whether attempts are sampled."""


class Schedule:
    """One champion, whose attempts are stored and meet every candidate."""

    def __init__(self, world: str, draw: np.random.Generator) -> None:
        shape, self._is_sampled = WORLDS[world]
        self._draw = draw
        self._chances = draw.beta(shape, shape, TASKS) if shape else np.full(TASKS, 0.5)
        self._champion = self._attempts(self._chances)

    def promotes(self, spec: RetrainSpec, decision: int, gain: float) -> bool:
        missed = 1 - self._chances
        candidate = self._attempts(self._chances + gain * missed / missed.mean())
        look = partial(self._result, candidate)
        again = partial(look, gate.MORE_ATTEMPTS) if self._is_sampled else None
        result = gate.within_budget(spec, decision, look(1), again)
        if result["p_value"] > result.get("level", 0.2):  # which spares most of the bootstraps
            return False
        same = {"cut_off": 0, "tokens": 1}
        result |= {"gain": paired_interval(result["gains"]), "champion": same, "candidate": same}
        return not any(gate.objections(spec, result | {"measure": "success"}, {}))

    def _attempts(self, chances: np.ndarray) -> np.ndarray:
        return self._draw.random((gate.MORE_ATTEMPTS, TASKS)) < chances

    def _result(self, candidate: np.ndarray, attempts: int) -> gate.Result:
        gains = candidate[:attempts].mean(axis=0) - self._champion[:attempts].mean(axis=0)
        return {"gains": gains, "p_value": p_value(gains)}


def false_promotions(world: str, spec: RetrainSpec, schedules: int) -> float:
    """The share of schedules in which any of `CYCLES` candidates without a gain is promoted."""
    draw = np.random.default_rng(0)
    each = (Schedule(world, draw) for _ in range(schedules))
    hits = (any(one.promotes(spec, n + 1, 0) for n in range(CYCLES)) for one in each)
    return sum(hits) / schedules


def true_promotions(world: str, spec: RetrainSpec, schedules: int, decision: int) -> float:
    draw = np.random.default_rng(decision)
    hits = (Schedule(world, draw).promotes(spec, decision, GAIN) for _ in range(schedules))
    return sum(hits) / schedules


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=1000)
    schedules, decisions = parser.parse_args().schedules, (1, 10, CYCLES)
    rows = [["world", "budget", "no gain, any", *(f"a gain, as number {n}" for n in decisions)]]
    for world in WORLDS:
        for budget in (0.05, None):
            spec = RetrainSpec(error_budget=budget)
            rates = [false_promotions(world, spec, schedules)]
            rates += [true_promotions(world, spec, schedules, n) for n in decisions]
            rows.append([world, str(budget), *map(percent, rates)])
    print(aligned(rows))


if __name__ == "__main__":
    main()
