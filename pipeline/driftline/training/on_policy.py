"""One training run that samples its own examples, round after round.

Each round gets the steps that it would need if every rollout were kept, so the schedule and the
checkpoints work as in any other run. A step that is left without rows makes no update.
"""

import copy
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import torch
from peft.tuners import lora
from torch import Tensor

from driftline.models.loading import sampling_dtype
from driftline.models.policy import Policy
from driftline.training.examples import Example
from driftline.training.model import save_adapter, save_model
from driftline.training.offload import Offload, movable_storages
from driftline.training.settings import TrainSpec
from driftline.training.steps import OptimiserStep
from driftline.training.trainers import ObjectiveTrainer


@dataclass(frozen=True)
class Round:
    examples: list[Example]
    metrics: dict[str, float]


def empty_steps(count: int) -> Any:
    """A data set that only sets the length of the run."""
    return datasets.Dataset.from_dict({"examples": [[]] * count})


class OnPolicyTrainer(ObjectiveTrainer):
    steps_per_round: int
    batch_size: int
    play: Callable[[int], Round]
    """Samples the round of this number, counted from 1, with the weights as they are now."""
    _round: tuple[int, Round] | None = None

    def training_step(self, model: Any, inputs: dict[str, OptimiserStep], *_: Any) -> Tensor:
        model.train()
        if not (examples := self.row_model.parallel.ranks.from_first(self._examples)):
            return torch.zeros((), device=self.args.device)
        loss = super().training_step(model, {"step": OptimiserStep.of(examples, self.row_model)})
        self.record("loss", loss.item())
        return loss

    def _examples(self) -> list[Example]:
        earlier_rounds, place = divmod(self.state.global_step, self.steps_per_round)
        number = earlier_rounds + 1
        if self._round is None or self._round[0] != number:
            self._round = number, self.play(number)
        played, size = self._round[1], self.batch_size
        if place == 0:
            for metric, value in played.metrics.items():
                self.record(metric, value)
        self.record("round", number)
        return played.examples[place * size : (place + 1) * size]

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" not in self._metrics["train"]:  # a step without rows has no loss, not one of 0
            logs.pop("loss", None)
            logs.pop("grad_norm", None)
        super().log(logs, start_time)


class LiveModel:
    """The model that a trainer is updating, in the forms that samplers take."""

    def __init__(
        self, trainer: OnPolicyTrainer, spec: TrainSpec, policy: Policy, folder: Path
    ) -> None:
        self._trainer, self._spec, self._policy, self._folder = trainer, spec, policy, folder
        # A second set of modules around the same parameters, so a sampler may change its attention.
        model = trainer.row_model.model
        shared: dict[int, Any] = {id(parameter): parameter for parameter in model.parameters()}
        self.module = copy.deepcopy(model, shared).eval()
        vars(self.module).pop("forward", None)  # TRL's patch, which calls the original model
        self._offload = Offload()

    def snapshot(self) -> Policy:
        trainer, policy = self._trainer, self._policy
        shutil.rmtree(self._folder, ignore_errors=True)
        name = f"step-{trainer.state.global_step}"
        folder = self._folder / name
        if self._spec.lora and not policy.spec.adapter and _adapts_only_linear_layers(self.module):
            save_adapter(trainer.model, folder)
            return policy.with_adapter(folder, name)
        save_model(trainer, self._spec, policy, folder, self._folder, sampling_dtype(policy))
        return policy.with_weights(folder, name)

    def offload(self) -> None:
        self._offload.move_out(self._tensors())

    def restore(self) -> None:
        self._offload.restore()

    def gpu_share_kept(self) -> float:
        """The share of the GPU that `offload` cannot free, such as DDP's gradient buffers."""
        device = self.module.device
        if device.type != "cuda":
            return 0.0
        movable = sum(storage.nbytes() for storage in movable_storages(self.module.parameters()))
        total: int = torch.cuda.get_device_properties(device).total_memory
        return max(0, torch.cuda.memory_allocated(device) - movable) / total

    def _tensors(self) -> list[Tensor]:
        """The weights and the optimiser's state. Between steps there are no gradients."""
        states = self._trainer.optimizer.state.values()
        values = (value for state in states for value in state.values())
        return [*self.module.parameters(), *(one for one in values if isinstance(one, Tensor))]


def _adapts_only_linear_layers(model: Any) -> bool:
    """Engines cannot be relied on to apply an adapter to experts or embeddings."""
    adapted = (layer for layer in model.modules() if isinstance(layer, lora.LoraLayer))
    return all(isinstance(layer, lora.Linear) for layer in adapted)
