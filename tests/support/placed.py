"""A sampler and a verifier that note where they run, and can be held up or killed there."""

import asyncio
import os
import signal
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from driftline import Verdict, Verifier
from driftline.core.spec import RUNTIME
from support.scripted import Solver


def places(folder, event):
    """How often each (node, process) has noted an event."""
    file = Path(folder, event)
    return Counter(
        map(tuple, map(str.split, file.read_text().splitlines() if file.exists() else []))
    )


def _note(folder, event):
    with Path(folder, event).open("a") as file:
        print(os.environ.get("RAY_RAYLET_PID", "here"), os.getpid(), file=file)


def _must_wait(folder, event, company):
    """Until each replica has work in hand, so that no test depends on which starts first."""
    return len(places(folder, event)) < company or Path(folder, "hold").exists()


class Placed(Solver):
    notes: Annotated[str, RUNTIME]
    company: Annotated[int, RUNTIME] = 1
    deaths: Annotated[int, RUNTIME] = 0

    async def start(self, policy, context_limit):
        _note(self.notes, "loaded")
        engine = await super().start(policy, context_limit)
        generate, number = engine.generate, places(self.notes, "loaded").total()

        async def placed(request):
            _note(self.notes, "sampled")
            if number <= self.deaths and engine.calls:
                os.kill(os.getpid(), signal.SIGKILL)
            while _must_wait(self.notes, "sampled", self.company):
                await asyncio.sleep(0.05)
            return await generate(request)

        engine.generate = placed
        return engine


class Equal(Verifier):
    notes: Annotated[str, RUNTIME]
    company: Annotated[int, RUNTIME] = 1

    @contextmanager
    def scoring(self, store, usage):
        _note(self.notes, "opened")
        with super().scoring(store, usage) as scoring:

            def paid(cases):
                _note(self.notes, "scored")
                while _must_wait(self.notes, "scored", self.company):
                    time.sleep(0.05)
                usage["calls"] += len(cases)
                return scoring(cases)

            yield paid

    def verify(self, task, reply):
        return Verdict(float(reply == task.answer))
