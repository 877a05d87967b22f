"""Our sampling beside a turn-by-turn loop. Engines are started before the clock is."""

import asyncio
import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial

import torch

from benchmarks import quickstart
from benchmarks.by_turn import Dialogue, generating, play_by_turn
from benchmarks.harness import Figures, compared, fastest, in_turn, timed
from driftline.core.concurrency import together, usable_cores
from driftline.core.hashing import seed_from, uniform_from
from driftline.core.records import Message, Task, Trajectory, Turn
from driftline.distributed.process import keep_freed_memory
from driftline.environments import Environment, Response
from driftline.models.chat import Chat
from driftline.models.loading import load_model
from driftline.models.policy import Policy
from driftline.models.samplers import Distribution, Engine, Request
from driftline.models.samplers.vllm import VllmEngine, VllmSampler
from driftline.rollouts.dialogue import RolloutRunner, RolloutSpec

_TASKS, _CONTEXT = 16, 512
_WITH_A_TOOL = {"per_task": 1, "max_tokens": 64, "environment_threads": 16}
_VLLM_ON_CPU = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_CPU_KVCACHE_SPACE": "2"}


class SlowTool(Environment):
    """Answers each turn after a seeded wait, as a service does: mostly short, now and then long."""

    mean_seconds: float = 1.0

    def respond(self, task: Task, turns: Sequence[Turn]) -> Response:
        chance = uniform_from(task.task_id, len(turns))
        time.sleep(-self.mean_seconds * math.log(1 - chance))
        return Response([Message(role="user", content="Check that, and go on.")])


def embedded() -> Figures:
    """The sides draw different replies, so the ratios are of seconds for each sampled token."""
    _, _, spec, tasks = _quickstart()
    settings = {f"batch {n}": partial(_generate, n) for n in (32, 64)}
    best, chosen = fastest({name: partial(side, _TASKS // 2) for name, side in settings.items()})
    with _vllm() as (loop, engine):
        on_vllm = partial(_play_on_vllm, loop, engine, spec, tasks[:_TASKS])
        sides = in_turn(baseline=settings[best], ours=_embedded, vllm=on_vllm, here={"vllm"})
    return _per_token(sides) | chosen


def with_a_slow_tool() -> Figures:
    _, chat, _, tasks = _quickstart()
    tasks, spec = tasks[:16], RolloutSpec(environment=SlowTool(), **_WITH_A_TOOL)

    async def reply(engine: Engine, dialogue: Dialogue) -> list[int]:
        name, context = dialogue.task.task_id, dialogue.conversation.context
        seed = seed_from(name, dialogue.sample, len(dialogue.turns) + 1)  # as RolloutRunner's
        request = Request(name, context, spec.max_tokens, chat.stop_ids, seed, Distribution())
        return (await engine.generate(request)).token_ids

    with _vllm() as (loop, engine):

        def generate(dialogues: list[Dialogue]) -> list[list[int]]:
            return loop.run(together(reply(engine, dialogue) for dialogue in dialogues))

        def with_barriers() -> Figures:
            loop.run(engine.clear())
            with timed() as figures:
                dialogues = play_by_turn(generate, chat, spec, tasks)
            return figures | _tokens(dialogues)

        ours = partial(_play_on_vllm, loop, engine, spec, tasks)
        return compared(in_turn(baseline=with_barriers, ours=ours, here={"baseline", "ours"}))


@cache
def _quickstart() -> tuple[Policy, Chat, RolloutSpec, list[Task]]:
    project = quickstart.project({"policy.dtype": "float32"})
    policy, spec = project.pin_policy(), project.recipe.sample.rollout_spec()
    tasks = quickstart.tasks_of(project, "train")
    spec.environment.gold_problem(tasks[0])  # starts the verifier's processes
    return policy, Chat.load(policy), spec, tasks


def _generate(batch: int, count: int = _TASKS) -> Figures:
    policy, chat, spec, tasks = _quickstart()
    generate = generating(load_model(policy, "float32"), chat, spec, batch)
    torch.manual_seed(0)
    with timed() as figures:
        dialogues = play_by_turn(generate, chat, spec, tasks[:count])
    return figures | _tokens(dialogues)


def _embedded() -> Figures:
    keep_freed_memory()  # as the process of every stage does
    policy, _, spec, tasks = _quickstart()
    with asyncio.Runner() as loop:
        engine = loop.run(quickstart.project({}).recipe.sample.sampler.start(policy, _CONTEXT))
        figures = loop.run(_play(engine, spec, tasks[:_TASKS]))
        loop.run(engine.close())
    return figures


@contextmanager
def _vllm() -> Iterator[tuple[asyncio.Runner, VllmEngine]]:
    for name, value in _VLLM_ON_CPU.items():
        os.environ.setdefault(name, value)
    cores = ",".join(map(str, usable_cores()))
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", cores)  # or it leaves one idle
    # On CPU, a seeded request that is chunked kills the engine.
    options = {"enforce_eager": True, "enable_chunked_prefill": False, "max_num_seqs": 128}
    sampler = VllmSampler(engine_args=options | {"max_num_batched_tokens": 1024})
    with asyncio.Runner() as loop:
        engine = loop.run(sampler.start(_quickstart()[0], _CONTEXT))
        assert isinstance(engine, VllmEngine)
        try:
            yield loop, engine
        finally:
            loop.run(engine.close())


def _play_on_vllm(
    loop: asyncio.Runner, engine: VllmEngine, spec: RolloutSpec, tasks: Sequence[Task]
) -> Figures:
    loop.run(engine.clear())  # or it would hold every context of the last run
    return loop.run(_play(engine, spec, tasks))


async def _play(engine: Engine, spec: RolloutSpec, tasks: Sequence[Task]) -> Figures:
    runner = RolloutRunner(spec, _quickstart()[1], engine, ())
    with timed() as figures:
        played = await together(runner.play(t, i) for t in tasks for i in range(spec.per_task))
    return figures | _tokens(played)


def _tokens(played: Sequence[Dialogue | Trajectory]) -> Figures:
    return {"tokens": sum(len(turn.token_ids) for one in played for turn in one.turns)}


def _per_token(sides: dict[str, Figures]) -> Figures:
    for side in sides.values():
        side["tokens_per_second"] = side["tokens"] / side["seconds"]
    rate = {name: side["tokens_per_second"] for name, side in sides.items()}
    ratios = {"ratio": rate["baseline"], "ratio_to_vllm": rate["vllm"]}
    return {name: rate["ours"] / other for name, other in ratios.items()} | sides
