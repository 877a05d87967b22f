"""Predicts the peak memory of training on one device, from a model's shape.

docs/estimate.md has the measurements that it is held against.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from driftline.models.hardware import GB, Hardware
from driftline.models.loading import model_without_weights
from driftline.models.shape import Shape
from driftline.training.head import tokens_per_chunk
from driftline.training.loading import uses_bf16
from driftline.training.lora import quantisable_layers, with_adapter

if TYPE_CHECKING:  # the GPU checks run without pydantic
    from driftline.models.policy import Policy
    from driftline.training.settings import LoraSpec, TrainSpec

_USABLE = 0.85
"""The share of a device that tensors can fill. The rest goes to fragmentation and to CUDA."""
_ACTIVATIONS_ON_A_CPU = 8 * GB
"""More are recomputed, since other programs share main memory."""
_LIBRARIES_ON_A_CPU = 0.7 * GB
_HEAP_WITH_HOLES = 1.25
"""On a CPU, freed temporaries leave holes between the activations. Fitted to measured peaks."""
_BYTES_IN_4_BITS = 0.516
"""With each block's scale."""


@dataclass(frozen=True)
class TrainingMemory:
    """All sizes are in bytes. `tokens` are those whose activations exist at one time."""

    shape: Shape
    hardware: Hardware
    bf16: bool
    adapter: int = 0
    """The parameters of a LoRA adapter. With none, the whole model is trained."""
    quantised: int = 0
    """How many of the model's parameters are held in 4 bits."""
    shards: int = 1
    is_replicated: bool = False
    """Under DDP, whose buckets hold a second set of gradients."""
    optimiser: float = 8
    """For each trained parameter: AdamW's two moments, in float32."""

    @classmethod
    def of(
        cls, policy: "Policy", spec: "TrainSpec", hardware: Hardware, ranks: int
    ) -> "TrainingMemory":
        optimiser = str(spec.trl.get("optim", "adamw"))
        is_adam = optimiser.startswith("adamw") and not optimiser.endswith("bit")
        shards = ranks if spec.launch.strategy == "fsdp" else 1
        model = model_without_weights(policy)
        alone = cls.of_model(model, spec.lora, hardware, uses_bf16(spec, hardware))
        parallel = replace(alone, shards=shards, is_replicated=ranks > shards)
        return replace(parallel, optimiser=8 if is_adam else 2)

    @classmethod
    def of_model(
        cls, model: Any, lora: "LoraSpec | None", hardware: Hardware, bf16: bool
    ) -> "TrainingMemory":
        """From a model on the meta device, which gains the adapter."""
        shape, adapter, quantised = Shape.of(model), 0, 0
        if lora:
            layers = quantisable_layers(model).values() if lora.quantize else ()
            quantised = sum(layer.weight.numel() for layer in layers)
            with torch.device("meta"):
                adapter, _ = with_adapter(model, lora).get_nb_trainable_parameters()
        return cls(shape, hardware, bf16, adapter, quantised)

    def training(self, tokens: int, recompute: bool) -> float:
        shape, trained = self.shape, self.adapter or self.shape.parameters
        state = (self._weights + 4 * self.adapter + (4 + self.optimiser) * trained) / self.shards
        state += self._libraries + 4 * trained * self.is_replicated
        if self.shards > 1:  # the embeddings, the head and two layers, gathered, with gradients
            state += (2 if self.adapter else 8) * (2 * shape.head + 2 * self._layer_weights)
        # The logits' softmax, its gradient, and the gradient that comes to it, in float32.
        head = 12 * self._logits(tokens) + (0 if self.adapter else 4 * shape.head)
        if recompute:
            inputs = tokens * shape.layers * shape.hidden * self._bytes_of_a_weight
            return state + inputs + max(head, 1.5 * self.activations(tokens) / shape.layers)
        casts = 2 * trained if self.bf16 else 0
        return state + casts + self.activations(tokens) + head

    def scoring(self, tokens: int) -> float:
        """A pass without gradient, as in the reference stage."""
        layer = 0.7 * self.activations(tokens) / self.shape.layers
        return self._libraries + self._weights + max(10 * self._logits(tokens), layer)

    def needs_recomputing(self, tokens: int) -> bool:
        """Whether activations must be recomputed, which takes a third more arithmetic."""
        if not self.hardware.gpus and self.activations(tokens) > _ACTIVATIONS_ON_A_CPU:
            return True
        return self.training(tokens, recompute=False) > _USABLE * self.hardware.memory

    @property
    def _libraries(self) -> float:
        return 0 if self.hardware.gpus else _LIBRARIES_ON_A_CPU

    @property
    def _bytes_of_a_weight(self) -> int:
        return 2 if self.adapter and self.bf16 else 4

    @property
    def _weights(self) -> float:
        whole = self.shape.parameters - self.quantised
        return self._bytes_of_a_weight * whole + _BYTES_IN_4_BITS * self.quantised

    @property
    def _layer_weights(self) -> float:
        return (self.shape.parameters - self.shape.head) / self.shape.layers

    def activations(self, tokens: int) -> float:
        """What the layers keep for the backward pass."""
        shape, norms = self.shape, self.shape.layers * self.shape.hidden
        # Each linear layer keeps its input, and the gates and attention keep one and a half times
        # the outputs. Norms work in float32, and keep less if their weights are frozen.
        if self.bf16:
            size = 2 * shape.inputs + 3 * shape.outputs + (2 if self.adapter else 10) * norms
        else:
            size = 4 * shape.inputs + 6 * shape.outputs
        return tokens * size * (1 if self.hardware.gpus else _HEAP_WITH_HOLES)

    def _logits(self, tokens: int) -> int:
        vocabulary = self.shape.vocabulary
        return vocabulary * min(tokens, tokens_per_chunk(vocabulary, self.hardware.gpus > 0))
