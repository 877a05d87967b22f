"""Says whether each stage fits the hardware, and which settings would make it fit."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from driftline.core import progress
from driftline.core.errors import BadInputError
from driftline.executor.estimate import StageEstimate
from driftline.executor.estimate.costs import Cost
from driftline.executor.estimate.stages import StageCosts
from driftline.executor.plan import Project
from driftline.models.hardware import GB, Hardware
from driftline.store.artifacts import Artifact

_CLEARLY = 1.1
"""A job is refused only if it needs this many times the memory, since the estimate may be high."""


def estimate(costs: StageCosts) -> list[StageEstimate]:
    """Also warns of each stage that does not fit."""
    estimates = []
    for stage in _needed_stages(costs.project):
        cost = costs.of(stage)
        if not (fits := _fits(cost, costs.hardware)):
            progress.warn(_complaint(costs, stage, cost))
        memory = round(cost.memory / GB, 1)
        estimates.append(
            StageEstimate(stage, int(cost.tokens), memory, fits, round(cost.seconds, 1))
        )
    return estimates


def check_fit(project: Project, task_set: Artifact, stages: Collection[str]) -> None:
    """Refuses a stage that cannot fit even on short dialogues, and warns of one that may not."""
    if project.recipe.allow_too_large:
        return
    costs, replicas = StageCosts(project, task_set, Hardware.here()), project.recipe.replicas
    for stage in _needed_stages(project):
        if stage not in stages or stage not in costs.with_a_model or replicas.cluster_for([stage]):
            continue
        try:
            cost = costs.of(stage)
        except BadInputError:  # vLLM and judges run some models that transformers cannot build
            continue
        if cost.least_memory > _CLEARLY * cost.share * costs.hardware.memory:
            overrule = "To run it all the same, set allow_too_large=true."
            raise BadInputError(f"{_complaint(costs, stage, cost)} {overrule}")
        if not _fits(cost, costs.hardware):
            progress.warn(_complaint(costs, stage, cost))


def _needed_stages(project: Project) -> list[str]:
    return list(dict.fromkeys(step.stage for step in project.steps() if step.is_needed))


def _fits(cost: Cost, hardware: Hardware) -> bool:
    return cost.gpus <= hardware.gpus and cost.memory <= cost.share * hardware.memory


def _complaint(costs: StageCosts, stage: str, cost: Cost) -> str:
    hardware = costs.hardware
    part = f", of which it may fill {cost.share:.0%}" if cost.share < 1 else ""
    need = f"{cost.gpus} GPUs" if cost.gpus > hardware.gpus else f"up to {cost.memory / GB:.0f} GB"
    remedies = [
        " and ".join(f"{key}={str(value).lower()}" for key, value in settings.items())
        for settings in _remedies(costs, stage)
    ]
    advice = f"It would fit with {'; or with '.join(remedies)}." if remedies else ""
    advice = advice or "Choose a smaller model, or larger GPUs."
    return f"The {stage} stage needs {need}, and has {hardware}{part}. {advice}"


def _remedies(costs: StageCosts, stage: str) -> Iterator[dict[str, Any]]:
    """The candidates under which the stage fits, without those that only add to another."""
    found: list[dict[str, Any]] = []
    for settings in _candidates(costs, stage):
        if any(smaller.items() <= settings.items() for smaller in found):
            continue
        with suppress(BadInputError):  # a setting that this recipe cannot take
            amended = replace(costs, project=costs.project.amended(settings))
            if _fits(amended.of(stage), costs.hardware):
                found.append(settings)
                yield settings


def _candidates(costs: StageCosts, stage: str) -> list[dict[str, Any]]:
    train, gpus = costs.project.recipe.train, costs.hardware.gpus
    if stage not in ("reference", "train"):
        spread = {"sample.sampler.kind": "vllm", "sample.sampler.tensor_parallel_size": gpus}
        shorter = {"policy.max_context": 4096}
        return [shorter, {"sample.sampler.concurrency": 8}, *[spread] * (gpus > 0)]
    processes = train.launch.processes
    fewer = {"train.launch.processes": max(1, gpus)} if processes not in (1, gpus, "auto") else {}
    adapter = fewer if train.lora else fewer | {"train.lora.rank": 16}
    whole_copies = {"train.launch.strategy": "ddp"} if train.launch.strategy == "fsdp" else {}
    return [
        fewer | {"train.gradient_checkpointing": True},
        fewer | {"train.micro_batch_tokens": 1024},
        fewer | {"train.max_length": 4096},
        *[{"train.launch.processes": gpus, "train.launch.strategy": "fsdp"}] * (gpus > 1),
        adapter,
        adapter | whole_copies | {"train.lora.quantize": "4bit"},
    ]
