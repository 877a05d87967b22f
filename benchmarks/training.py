"""A training benchmark's ratio, and the figures that explain it."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch

from benchmarks import trainers
from benchmarks.harness import Figures, apart, compared, fastest, in_turn
from benchmarks.trainers import Workload
from driftline.models.cpu import speed_up_linear_layers

Baseline = Callable[[Workload], Figures]


def against_stock(settings: Mapping[str, Baseline], **ours: Workload) -> dict[str, Figures]:
    """An entry for each of `ours`. The baseline trains on the first, at the best of `settings`."""
    work = next(iter(ours.values()))
    step = replace(work, tasks=work.tasks[: work.tasks_per_step])
    best, chosen = fastest({name: partial(stock, step) for name, stock in settings.items()})
    own = {name: partial(trainers.ours, rows) for name, rows in ours.items()}
    sides = in_turn(baseline=partial(settings[best], work), **own)
    plain = sum(len(ids) for row in work.rows for ids in row["ids"])

    def entry(rows: Workload, side: Figures) -> Figures:
        operations, rate = apart(partial(_arithmetic, rows, side["packed_tokens"]))
        return compared({"baseline": sides["baseline"], "ours": side}) | {
            **chosen,
            "model": work.subject.name,
            "plain_tokens": plain,
            "plain_to_packed_tokens": plain / side["packed_tokens"],
            "matmul_gflops": rate / 1e9,
            "share_of_matmul_rate": operations / side["seconds"] / rate,
        }

    return {name: entry(rows, sides[name]) for name, rows in ours.items()}


def _arithmetic(work: Workload, packed_tokens: int) -> tuple[float, float]:
    """The operations in our linear layers, and how many a second the widest of them does alone."""
    model = work.subject.load()
    speed_up_linear_layers(model)
    layers = [m for m in model.base_model.modules() if isinstance(m, torch.nn.Linear)]
    predicting = {
        tuple(ids[:place])
        for row in work.rows
        for ids, turns in zip(row["ids"], row["turn"], strict=True)
        for place, turn in enumerate(turns)
        if turn
    }
    products = packed_tokens * sum(layer.weight.numel() for layer in layers)
    products += len(predicting) * model.get_output_embeddings().weight.numel()
    passes = 4 if work.is_paired else 3  # forwards, two gradients, and the reference
    return 2 * passes * products, _rate(max(layers, key=lambda layer: layer.weight.numel()))


@torch.no_grad()
def _rate(layer: torch.nn.Linear) -> float:
    on_gpu, best = layer.weight.is_cuda, float("inf")
    layer = layer.bfloat16() if on_gpu else layer
    states = layer.weight.new_empty(8192 if on_gpu else 1024, layer.in_features).normal_()
    for _ in range(20):
        started = time.perf_counter()
        for _ in range(5):
            output = layer(states)
        output[0, 0].item()  # waits for a GPU
        best = min(best, (time.perf_counter() - started) / 5)
    return 2 * len(states) * layer.weight.numel() / best
