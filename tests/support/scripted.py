"""Scripted samplers and verifiers, for faults and for determinism."""

import asyncio
import json
import os
import random
import re
import signal
from pathlib import Path
from typing import Annotated

from driftline import Completion, Engine, Sampler, Task, Verdict, Verifier
from driftline.core.spec import RUNTIME
from driftline.models.chat import Chat
from driftline.models.samplers.embedded import EmbeddedSampler
from driftline.rollouts.dialogue import RolloutRunner, RolloutSpec

TASK = Task("t", "train", "What is 2 + 3?", "5")


class Replies(Engine):
    """Gives the same replies, as text or ids, to every trajectory. The last one repeats."""

    def __init__(self, chat, *replies):
        self.replies = [
            [*chat.encode(r), chat.tokenizer.eos_token_id] if isinstance(r, str) else r
            for r in replies
        ]
        self.requests = []

    async def generate(self, request):
        turn = sum(r.trajectory_id == request.trajectory_id for r in self.requests)
        self.requests.append(request)
        ids = self.replies[min(turn, len(self.replies) - 1)][: request.max_tokens]
        return Completion(ids, [-1.0] * len(ids))


def play(chat, engine, task=TASK, **settings):
    return asyncio.run(RolloutRunner(RolloutSpec(**settings), chat, engine, (0,)).play(task, 0))


class Solver(Sampler):
    """Answers "What is a + b?" rightly with a given chance, as decided by the seed alone."""

    skill: float = 0.4
    layout: str = "{}"
    log: Annotated[str | None, RUNTIME] = None
    die_after: Annotated[int | None, RUNTIME] = None
    delay: Annotated[float, RUNTIME] = 0
    concurrency: Annotated[int, RUNTIME] = 4

    async def start(self, policy, context_limit):
        return SolverEngine(self, Chat.load(policy))


class Watched(Sampler):
    """The real embedded sampler, with a log of its requests."""

    log: Annotated[str, RUNTIME]

    async def start(self, policy, context_limit):
        engine = await EmbeddedSampler(kind="transformers").start(policy, context_limit)
        generate = engine.generate

        async def watched(request):
            note(self.log, request)
            return await generate(request)

        engine.generate = watched
        return engine


def note(file, request):
    with Path(file).open("a") as log:
        print(json.dumps({"id": request.trajectory_id, "seed": request.seed}), file=log)


class SolverEngine(Engine):
    def __init__(self, settings, chat):
        self.settings, self.chat, self.calls = settings, chat, 0
        self.concurrency = settings.concurrency

    async def generate(self, request):
        if self.calls == self.settings.die_after:
            os.kill(os.getpid(), signal.SIGKILL)
        self.calls += 1
        if self.settings.log:
            note(self.settings.log, request)
        await asyncio.sleep(self.settings.delay)
        left, right = re.search(r"(\d+) \+ (\d+)", self.chat.decode(request.prompt_ids)).groups()
        chance = random.Random(request.seed)
        miss = 0 if chance.random() < self.settings.skill else chance.randint(1, 2)
        reply = self.settings.layout.format(int(left) + int(right) + miss)
        ids = [*self.chat.encode(reply), request.stop_ids[0]][: request.max_tokens]
        return Completion(ids, [-1.0] * len(ids))


class Script(Sampler):
    """Draws each turn from its list of `replies`, by the seed. The last list repeats."""

    replies: list[list[str]]

    async def start(self, policy, context_limit):
        return ScriptEngine(self.replies, Chat.load(policy))


def script(*replies):
    return {"sample.sampler": {"kind": "support.scripted:Script", "replies": list(replies)}}


class ScriptEngine(Engine):
    def __init__(self, replies, chat):
        self.replies, self.chat = replies, chat

    async def generate(self, request):
        turn = self.chat.decode(request.prompt_ids).count("<|im_start|>assistant")
        chance = random.Random(request.seed)
        reply = chance.choice(self.replies[min(turn, len(self.replies)) - 1])
        ids = [*self.chat.encode(reply), request.stop_ids[0]][: request.max_tokens]
        return Completion(ids, [-chance.random() for _ in ids])


class Cued(Sampler):
    """Takes the first cue that the prompt holds. Rollout n gets its nth reply, starting over."""

    cues: list[tuple[str, list[str]]]

    async def start(self, policy, context_limit):
        return CuedEngine(self.cues, Chat.load(policy))


def cued(*cues):
    return {"sample.sampler": {"kind": "support.scripted:Cued", "cues": list(cues)}}


class CuedEngine(Engine):
    def __init__(self, cues, chat):
        self.cues, self.chat = cues, chat

    async def generate(self, request):
        prompt = self.chat.decode(request.prompt_ids)
        replies = next(replies for cue, replies in self.cues if cue in prompt)
        number = int(re.search(r"\d*$", request.trajectory_id)[0] or 0)
        ids = [*self.chat.encode(replies[number % len(replies)]), request.stop_ids[0]]
        ids = ids[: request.max_tokens]
        return Completion(ids, [-1.0] * len(ids))


class FailsOnFives(Verifier):
    def verify(self, task, reply):
        if "5" in reply:
            raise RuntimeError("the judge is down")
        return Verdict(float(reply == task.answer))


class Holdouts(Sampler):
    """Answers "What is n + 3?". From n = 100, a model solves the first so many tasks.

    A trained one first says "idk" to `unsure` of them. Below 100, the seed decides.
    """

    before: int = 60
    after: int = 80
    unsure: int = 0

    async def start(self, policy, context_limit):
        is_trained = "policy" in policy.inputs
        solved, unsure = (self.after, self.unsure) if is_trained else (self.before, 0)
        return HoldoutsEngine(Chat.load(policy), range(100 + unsure), 100 + unsure + solved)


class HoldoutsEngine(Engine):
    def __init__(self, chat, unsure, first_wrong):
        self.chat, self.unsure, self.first_wrong = chat, unsure, first_wrong

    async def generate(self, request):
        n = int(re.search(r"(\d+) \+ 3", self.chat.decode(request.prompt_ids))[1])
        miss = request.seed % 2 if n < 100 else n >= self.first_wrong
        reply = "idk" if n >= 100 and n in self.unsure else str(n + 3 + miss)
        ids = [*self.chat.encode(reply), request.stop_ids[0]]
        return Completion(ids, [-1.0] * len(ids))


def is_the_integer(reply, answer):
    """A verifier that fails on anything but digits."""
    return int(reply) == int(answer)
