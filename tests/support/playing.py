"""Plays environments that have state with a scripted engine, and without a store."""

import asyncio
import socket
import subprocess
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from driftline import Completion, Engine, Task
from driftline.core.concurrency import together
from driftline.core.records import replay
from driftline.rollouts.dialogue import RolloutRunner, RolloutSpec
from driftline.sources.generators import seed_label
from support.models import tiny_chat

EXAMPLES = Path(__file__).parents[2] / "examples"


class Player(Engine):
    """Replies with what a function makes of the context's text and the turn's number."""

    def __init__(self, reply, chat=None):
        self.reply = reply if callable(reply) else lambda _, turn: reply[min(turn, len(reply)) - 1]
        self.chat, self.requests = chat or tiny_chat(), []

    async def generate(self, request):
        self.requests.append(request)
        turn = sum(other.trajectory_id == request.trajectory_id for other in self.requests)
        text = self.reply(self.chat.decode(request.prompt_ids), turn)
        # A character at a time: "42" then has ids that encoding the text again would not give.
        pieces = text.replace("42", "4\0002").split("\0")
        ids = [i for piece in pieces for i in self.chat.encode(piece)] + [request.stop_ids[0]]
        return Completion(ids[: request.max_tokens], [-1.0] * len(ids[: request.max_tokens]))


def seeded(*seeds, split="train"):
    return [Task(f"seed-{n}", split, seed_label(n), "", columns={"seed": n}) for n in seeds]


def played(environment, engine, tasks, branching=None, count=1, **settings):
    """A trajectory for each task, or with `branching` the first task's group."""
    engine = engine if isinstance(engine, Engine) else Player(engine)
    spec = RolloutSpec(environment=environment, **settings)

    async def play():
        runner = RolloutRunner(spec, engine.chat, engine, (0,), is_branching=bool(branching))
        async with spec.environment.started(None) as runner.feedback_model:
            with closing(runner):
                if branching:
                    return await branching.grow(runner, tasks[0], count)
                return await together(runner.play(task, 0) for task in tasks)

    return asyncio.run(play())


def heard(trajectory):
    """All that the policy was told, after any system message."""
    return [m["content"] for m in trajectory.messages if m["role"] in ("user", "tool")]


def rewards(trajectory):
    return [step.reward for step in trajectory.steps]


def contexts(trajectory):
    """The ids that each turn was sampled after, as they are rebuilt from what is stored."""
    turns = trajectory.turns
    return [replay(turns[: turn.turn]).ids[: -len(turn.token_ids)] for turn in turns]


@contextmanager
def serving(*command):
    """Starts a server that takes its port as its last argument, and gives its address."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([*map(str, command), str(port)]) as server:
        try:
            while not _answers(port):
                assert server.poll() is None
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def _answers(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False
