"""An OpenEnv server with state: turn a dial to a target. `python dial.py PORT` serves it."""

import random
import sys
from typing import Any

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_app


class Move(Action):
    direction: str


class Reading(Observation):
    text: str


class Dial(Environment[Move, Reading, State]):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed: int | None = None, episode_id: str | None = None, **_: Any) -> Reading:
        self._at, self._target = random.Random(seed).sample(range(1, 6), 2)
        return self._read()

    def step(self, action: Move, timeout_s: float | None = None, **_: Any) -> Reading:
        self._at += {"up": 1, "down": -1}.get(action.direction.lower().strip(" ."), 0)
        return self._read()

    @property
    def state(self) -> State:
        return State()

    def _read(self) -> Reading:
        text = f"The dial is at {self._at}, and must reach {self._target}. Reply up or down."
        is_there = self._at == self._target
        return Reading(text=text, done=is_there, reward=float(is_there))


if __name__ == "__main__":
    app = create_app(Dial, Move, Reading, max_concurrent_envs=8)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
