"""ScienceWorld behind Gymnasium's interface, and its variations as tasks with their gold paths."""

from collections.abc import Iterator
from contextlib import closing
from functools import cache
from typing import Any

from driftline import Task

SIMPLIFICATIONS = "easy"
Step = tuple[str, float, bool, bool, dict[str, Any]]


def start_simulator() -> Any:
    from scienceworld import ScienceWorldEnv

    return ScienceWorldEnv()


simulator = cache(start_simulator)
"""A Java process. With `reuse_processes`, one serves many episodes in turn."""


def tasks(name: str, part: str, count: int) -> Iterator[dict[str, Any]]:
    """The first variations of a task in one of ScienceWorld's splits: train, dev or test."""
    with closing(start_simulator()) as world:
        world.load(name, 0, SIMPLIFICATIONS)
        for variation in list(getattr(world, f"get_variations_{part}")())[:count]:
            world.load(name, variation, SIMPLIFICATIONS, generateGoldPath=True)
            gold = [
                {"role": role, "content": text}
                for action in world.get_gold_action_sequence()
                for role, text in (("assistant", action), ("user", "(the simulator's answer)"))
            ]
            goal = world.get_task_description()
            yield {"prompt": goal, "name": name, "variation": variation, "gold": gold}


class Game:
    """Rewards are changes in the score, scaled so that they add up to 1 in a finished task."""

    def __init__(self, task: Task) -> None:
        self._variation = task.columns["name"], task.columns["variation"]

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        simulator().load(*self._variation, SIMPLIFICATIONS)
        self._score = 0  # the first look may already have scored, and the first step then pays it
        return simulator().reset()[0], {}

    def step(self, action: str) -> Step:
        observation, _, is_done, info = simulator().step(action)
        # A fatal move sets the score to -100. Here the score before it stands.
        before, self._score = self._score, self._score if info["score"] < 0 else info["score"]
        return observation, (self._score - before) / 100, is_done, False, {}
