"""What it costs to sample from one model, to score with it, or to train it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from pydantic import JsonValue

from driftline.executor.estimate.workload import Dialogues
from driftline.models.chat import NO_LIMIT, context_limit_of
from driftline.models.hardware import GB, Hardware
from driftline.models.loading import model_without_weights, quantisation_of, sampling_dtype
from driftline.models.policy import Policy
from driftline.models.samplers import Sampler
from driftline.models.samplers.auto import AutoSampler
from driftline.models.samplers.vllm import VllmSampler
from driftline.models.shape import Shape
from driftline.training.forward import PaddedForward, TreeForward
from driftline.training.memory import TrainingMemory
from driftline.training.settings import TrainSpec

_ENGINE = GB
"""An engine's activations and logits, or on a CPU its libraries."""
_MOST_IN_FLIGHT = 256
_BEYOND_A_WINDOW = 16_384
"""The tokens of two batches, which vLLM keeps in a layer besides its sliding window."""


@dataclass(frozen=True)
class Cost:
    """Sizes are in bytes, on the fullest device."""

    tokens: float = 0
    seconds: float = 0
    memory: float = 0
    """With the longest dialogues that the recipe allows."""
    least_memory: float = 0
    """With short ones."""
    share: float = 1
    """The share of the device that the job may fill."""
    gpus: int = 0
    """How many the job cannot start without."""

    def __add__(self, later: "Cost") -> "Cost":
        """The cost of one job after the other."""
        fullest = max(self, later, key=lambda cost: cost.memory / cost.share)
        tokens, seconds = self.tokens + later.tokens, self.seconds + later.seconds
        return replace(fullest, tokens=tokens, seconds=seconds, gpus=max(self.gpus, later.gpus))

    def times(self, count: float) -> "Cost":
        return replace(self, tokens=count * self.tokens, seconds=count * self.seconds)


@dataclass(frozen=True)
class ModelCosts:
    policy: Policy
    hardware: Hardware

    @cached_property
    def _model(self) -> Any:
        return model_without_weights(self.policy)

    @cached_property
    def shape(self) -> Shape:
        return Shape.of(self._model)

    @property
    def context(self) -> int:
        return context_limit_of(self.policy, self._model.config.get_text_config())

    def sampling(self, sampler: Sampler, work: Dialogues, share: float, copies: int) -> Cost:
        """`copies` replicas each hold the model, and keep to `share` of their devices."""
        if not sampler.loads_weights or sampler.is_users_own:  # what that holds, only it knows
            return Cost(work.tokens)
        hardware, gpus = self.hardware, sampler.gpus_per_replica
        is_8_bit = str(_engine_args(sampler).get("kv_cache_dtype")).startswith("fp8")
        shape, number = self.shape, (1 if is_8_bit else self._width) / gpus
        weights, cached = self._served_weights(sampler, gpus), number * shape.cached
        on_gpu = hardware.gpus > 0
        if isinstance(sampler, VllmSampler) or (on_gpu and isinstance(sampler, AutoSampler)):
            # vLLM fits its batch to its memory, but will not start without room for one context.
            context = work.longest if self.context == NO_LIMIT else self.context
            unseen = max(0, context - shape.window - _BEYOND_A_WINDOW)
            least = memory = weights + _ENGINE + cached * context - number * shape.windowed * unseen
            room = (share * hardware.memory - weights - _ENGINE) / max(1, cached * work.length)
            batch = max(1, min(room, _MOST_IN_FLIGHT, work.count))
        else:
            batch = max(1, min(sampler.most_in_flight, work.count))
            least, memory = weights + _ENGINE, weights + _ENGINE + batch * cached * work.longest
        # Each step reads the weights once for its batch, and every dialogue's keys and values.
        read = weights / batch + cached * (work.prompt + work.rest / 2)
        seconds = self._pass_seconds(work.tokens) / gpus
        seconds += work.count * work.rest * read / hardware.bandwidth
        if on_gpu:
            return Cost(work.tokens, seconds / copies, memory, least, share, gpus)
        return Cost(work.tokens, seconds, copies * memory, copies * least)

    def reading(self, work: Dialogues, sampler: Sampler | None = None) -> Cost:
        """One pass over each dialogue, as a judge makes."""
        gpus = max(1, sampler.gpus_per_replica) if sampler else 1
        tokens, weights = work.count * work.length, self._served_weights(sampler, gpus)
        return Cost(tokens, self._pass_seconds(tokens), weights + _ENGINE, weights + _ENGINE)

    def reference(self, spec: TrainSpec, work: Dialogues) -> Cost:
        model, budget = TrainingMemory.of(self.policy, spec, self.hardware, 1), self._budget(spec)
        memory, least = model.scoring(max(budget, work.longest)), model.scoring(0)
        return Cost(work.tokens, self._pass_seconds(work.tokens), memory, least)

    def training(
        self, spec: TrainSpec, work: Dialogues, rows_per_example: int, share: float = 1
    ) -> Cost:
        hardware, launch = self.hardware, spec.launch
        local = max(1, hardware.gpus) if launch.processes == "auto" else launch.processes
        ranks = launch.nodes * (min(local, hardware.gpus) or local)
        model = TrainingMemory.of(self.policy, spec, hardware.part(share), ranks)
        longest = rows_per_example * min(work.longest, spec.max_length or NO_LIMIT)
        held = max(self._budget(spec), longest)
        recompute = spec.gradient_checkpointing
        recompute = model.needs_recomputing(held) if recompute is None else recompute
        in_a_step = min(spec.batch_size, work.count) * rows_per_example * work.length
        memory = model.training(int(max(longest, min(held, in_a_step))), recompute)
        least = model.training(int(min(held, work.prompt)), recompute)
        steps = work.count / rows_per_example / spec.batch_size
        epochs = spec.max_steps / max(1, steps) if spec.max_steps else spec.epochs
        # Forwards, the gradients of inputs and of weights that are trained, and forwards again.
        passes = 2 + (not spec.lora) + recompute
        tokens = epochs * work.tokens
        seconds = passes * self._pass_seconds(tokens)
        if hardware.gpus:
            return Cost(tokens, seconds / ranks, memory, least, share, local)
        return Cost(tokens, seconds, local * memory, local * least)

    def _budget(self, spec: TrainSpec) -> int:
        is_padded, on_gpu = spec.forward == "padded", self.hardware.gpus > 0
        forward = PaddedForward() if is_padded else TreeForward(on_gpu)
        return spec.micro_batch_tokens or forward.default_budget

    def _pass_seconds(self, tokens: float) -> float:
        return 2 * tokens * (self.shape.products + self.shape.head) / self.hardware.flops

    @property
    def _width(self) -> int:
        """The bytes of a number in a sampler."""
        return 4 if sampling_dtype(self.policy, self.hardware) == "float32" else 2

    def _served_weights(self, sampler: Sampler | None, gpus: int) -> float:
        """On each of the GPUs."""
        arguments = _engine_args(sampler)
        scheme, offloaded = arguments.get("quantization"), arguments.get("cpu_offload_gb")
        if self.hardware.gpus and (stored := quantisation_of(self._model.config)):
            scheme = stored.get("quant_method")
        whole = self.shape.parameters * (1 if scheme == "fp8" else 0.55 if scheme else self._width)
        return max(0, whole / gpus - (offloaded * GB if isinstance(offloaded, int | float) else 0))


def _engine_args(sampler: Sampler | None) -> dict[str, JsonValue]:
    return sampler.engine_args if isinstance(sampler, VllmSampler) else {}
