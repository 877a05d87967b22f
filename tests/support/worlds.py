"""Environments with state, for tests. Instances import this file, so it imports little."""

import os
import random
import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated

from driftline import Instance, Response, StatefulEnvironment
from driftline.core.spec import RUNTIME


class Counting(StatefulEnvironment):
    """Adds each reply to a total that starts at the seed, and pays when that is a multiple of 5.

    `faults` says what goes wrong, by seed. The `log` gets a line for all that happens.
    """

    max_turns: int = 3
    is_copied: bool = False
    is_random: bool = False
    faults: Annotated[dict[int, str], RUNTIME] = {}
    log: Annotated[str | None, RUNTIME] = None

    def open(self, task, seed):
        return Count(self.faults.get(seed), self.log, seed, self.is_copied, self.is_random)


class Count(Instance):
    def __init__(self, fault, log, seed, is_copied, is_random):
        self.fault, self.log, self.total, self.is_random = fault, log, seed, is_random
        self.can_be_copied, self.state_key = is_copied, seed
        if fault == "open":
            raise OSError("no such level")
        self.observation = f"Total {seed}."
        self.note("open")

    def step(self, turn):
        self.note("step")
        if self.fault and turn.turn == 2 and (said := self.misbehave()):
            return said
        self.total = self.state_key = self.total + int(turn.text)
        if self.total % 5 == 0 and not self.fault:
            return Response(end_reason="won", reward=1)
        # From the global generator, as many libraries draw.
        luck = os.urandom(8).hex() if self.is_random else random.randrange(100)
        return Response([{"role": "user", "content": f"Total {self.total}, {luck}."}], reward=0)

    def close(self):
        self.note("close")

    def note(self, event):
        if self.log:
            with Path(self.log).open("a") as log:
                print(event, os.getpid(), file=log)

    def misbehave(self):
        match self.fault:
            case "raise":
                raise KeyError("no such move")
            case "die":
                print("out of memory", file=sys.stderr)
                os._exit(3)
            case "hang":  # with a child that leaves its group, as a server would
                child = subprocess.Popen(["sleep", "600"], start_new_session=True)
                self.note(f"hang {child.pid}")
                time.sleep(600)
            case "print":
                while True:
                    print("x" * 1000)
            case "talk":
                return Response([{"role": "user", "content": "x" * 2**21}])
            case "nan":
                return Response(end_reason="won", reward=float("nan"))
            case "tuple":
                return "text", 1.0, True
        return None


def events_in(log):
    """The first word of each line of a `Counting` log."""
    return [line.split()[0] for line in log.read_text().splitlines()] if log.exists() else []
