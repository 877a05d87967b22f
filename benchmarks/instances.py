"""Whether instances wait side by side: 64 whose steps each take 100 ms, against one."""

import asyncio
import time
from contextlib import closing
from functools import partial

from benchmarks.harness import Figures, in_turn, timed
from driftline import (
    Completion,
    Engine,
    Instance,
    Request,
    Response,
    StatefulEnvironment,
    Task,
    Turn,
)
from driftline.core.concurrency import together
from driftline.models.chat import Chat
from driftline.models.policy import PolicySpec
from driftline.rollouts.dialogue import RolloutRunner, RolloutSpec

_STEP_SECONDS = 0.1
_TURNS = 10


class Waiting(StatefulEnvironment):
    def open(self, task: Task, seed: int) -> Instance:
        return _Wait()


class _Wait(Instance):
    def step(self, turn: Turn) -> Response:
        time.sleep(_STEP_SECONDS)
        return Response([{"role": "user", "content": f"Step {turn.turn}."}], reward=0)


class _Scripted(Engine):
    async def generate(self, request: Request) -> Completion:
        return Completion([100, request.stop_ids[0]], [0.0, 0.0])


def run() -> Figures:
    """`slowdown` leaves out the start of the instances' host, which would flatter it."""
    sides = in_turn(one=partial(_play, 1), many=partial(_play, 64))
    return {"slowdown": sides["many"]["seconds"] / sides["one"]["seconds"], **sides}


def _play(count: int) -> Figures:
    from transformers import AutoTokenizer  # not at the top, where the host would pay for it

    from benchmarks.subjects import SMALL

    chat = Chat(AutoTokenizer.from_pretrained(SMALL), PolicySpec())
    spec = RolloutSpec(environment=Waiting(max_turns=_TURNS))
    tasks = [Task(str(number), "train", f"Wait {number}.", "") for number in range(count)]

    async def play() -> Figures:
        with closing(RolloutRunner(spec, chat, _Scripted(), ())) as runner:
            with timed() as start:
                await runner.initial_state(tasks[0])
            with timed() as figures:
                played = await together(runner.play(task, 0) for task in tasks)
        assert all(len(one.turns) == _TURNS and not one.failure for one in played)
        return figures | {"start_seconds": start["seconds"]}

    return asyncio.run(play())
