"""Training on rows of set lengths. Their ids are random, which costs the same as text."""

import random
from functools import partial

from benchmarks.harness import Figures
from benchmarks.subjects import FIFTH, LARGE
from benchmarks.trainers import Workload, stock_dpo, stock_sft
from benchmarks.training import Baseline, against_stock
from driftline.training.examples import Example, TokenRow


def shared_prompt() -> Figures:
    return _sft(Workload(FIFTH, rollouts(1, prompt=1000, reply=100), 1), batches=(1, 2))


def long_reply() -> Figures:
    return _sft(Workload(FIFTH, rollouts(1, prompt=100, reply=800), 1), batches=(1, 2))


def dpo() -> Figures:
    return _dpo(Workload(FIFTH, _pairs(4), 4), batches=(1, 2))


def agent() -> Figures:
    return _sft(Workload(FIFTH, [_agent_rollouts(0)], 1), batches=(1,))


def agent_on_a_gpu() -> Figures:
    return _sft(Workload(LARGE, list(map(_agent_rollouts, range(8))), 2), batches=(1, 2))


def shared_prompt_on_a_gpu() -> Figures:
    return _sft(Workload(LARGE, rollouts(64, prompt=1000, reply=100), 8), batches=(4, 8))


def long_reply_on_a_gpu() -> Figures:
    return _sft(Workload(LARGE, rollouts(64, prompt=100, reply=800), 8), batches=(4, 8))


def dpo_on_a_gpu() -> Figures:
    return _dpo(Workload(LARGE, _pairs(256), 32), batches=(4, 8))


def _sft(work: Workload, batches: tuple[int, ...]) -> Figures:
    """Rows of one length have no padding for grouping or packing to save."""
    settings = {f"batch {n}": partial(stock_sft, batch=n) for n in batches}
    return against_stock(settings, ours=work)["ours"]


def _dpo(work: Workload, batches: tuple[int, ...]) -> Figures:
    settings: dict[str, Baseline] = {
        f"batch {n}": partial(stock_dpo, batch=n, precompute=False) for n in batches
    }
    precomputed = partial(stock_dpo, batch=batches[0], precompute=True)
    settings[f"batch {batches[0]}, precomputed"] = precomputed
    return against_stock(settings, ours=work)["ours"]


def rollouts(tasks: int, prompt: int, reply: int) -> list[list[Example]]:
    groups = (_rows(task, 8, prompt, reply) for task in range(tasks))
    return [[Example(rows=[row], share=1, weight=1) for row in rows] for rows in groups]


def _agent_rollouts(seed: int) -> list[Example]:
    """Eight rollouts of eight turns after 4,000 tokens. They branch in turns 1, 4 and 7."""
    ids = partial(random.Random(seed).choices, range(100, 9000))
    reply, result = 60, 40
    rollouts, turn = [ids(k=4000)], [0] * 4000
    for number in range(1, 9):
        rollouts = [own + ids(k=reply + result) for own in rollouts * (1 + (number % 3 == 1))]
        turn += [number] * reply + [0] * result
    rows = (TokenRow(ids=[own[:-result]], turn=[turn[:-result]], reference=[]) for own in rollouts)
    return [Example(rows=[row], share=1, weight=1) for row in rows]


def _pairs(tasks: int) -> list[list[Example]]:
    return [
        [Example(rows=_rows(task, 2, 500, 100), share=1, desirable=True)] for task in range(tasks)
    ]


def _rows(seed: int, count: int, prompt: int, reply: int) -> list[TokenRow]:
    ids = partial(random.Random(seed).choices, range(100, 9000))
    shared, turn = ids(k=prompt), [0] * prompt + [1] * reply
    return [TokenRow(ids=[shared + ids(k=reply)], turn=[turn], reference=[]) for _ in range(count)]
