"""The memory that `driftline estimate` predicts for training, beside the peak of a real run.

A run takes two steps of two full micro-batches, and recomputes activations if Driftline would.
"""

import gc
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks import trainers
from benchmarks.harness import Figures, apart, measured
from benchmarks.long_rows import rollouts
from benchmarks.subjects import FIFTH, WHOLE, Subject, qwen
from driftline.core import progress
from driftline.models.hardware import GB, Hardware
from driftline.training.forward import TreeForward
from driftline.training.memory import TrainingMemory

_ROWS_IN_A_MICRO_BATCH = 4


@dataclass(frozen=True)
class _Lora:
    """`LoraSpec`'s defaults. That class needs pydantic, which a bare GPU machine lacks."""

    rank: int = 16
    alpha: float = 32
    target_modules: str = "all-linear"
    quantize: str | None = None


def on_a_gpu() -> Figures:
    """Each run is held to the memory of the card that it names, so finishing shows that it fits."""
    cases = [(size, lora, 80) for size in ("0.5B", "1.5B", "3B") for lora in (None, _Lora())]
    cases += [("7B", _Lora(), 80), ("7B", _Lora(quantize="4bit"), 24)]
    runs = (_case(qwen(size), lora, Hardware.named(f"1x{card}")) for size, lora, card in cases)
    return {"runs": list(runs)}


def on_a_cpu() -> Figures:
    subjects = (FIFTH, WHOLE, qwen("0.5B", False))
    cases = [(subject, lora, Hardware.here()) for subject in subjects for lora in (None, _Lora())]
    return {"runs": [apart(partial(_case, *case)) for case in cases]}


def _case(subject: Subject, lora: _Lora | None, hardware: Hardware) -> Figures:
    memory = TrainingMemory.of_model(subject.load(device="meta"), lora, hardware, subject.on_gpu)
    tokens = TreeForward(subject.on_gpu).default_budget
    length, per_step = tokens // _ROWS_IN_A_MICRO_BATCH, 2 * _ROWS_IN_A_MICRO_BATCH
    tasks = [task[:1] for task in rollouts(2 * per_step, prompt=100, reply=length - 100)]
    work = trainers.Workload(subject, tasks, per_step, lora, memory.needs_recomputing(tokens))
    figures = {"model": subject.name, "lora": lora and vars(lora), "recomputed": work.recompute}
    if subject.on_gpu:
        card = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, (hardware.memory - GB) / card))
        gc.collect()
        torch.cuda.empty_cache()
    ran = measured(partial(trainers.ours, work))
    peak = 1e9 * ran["peak_gpu_gb" if subject.on_gpu else "peak_gb"]
    predicted = memory.training(tokens, work.recompute)
    figures |= {"predicted_gb": predicted / GB, "measured_gb": peak / GB}
    figures |= {"error": predicted / peak - 1, "seconds": ran["seconds"], "forward": ran["forward"]}
    progress.say(f"  {figures}")
    return figures
