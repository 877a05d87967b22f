"""A prefix that is computed once and held, so that several micro-batches can continue from it."""

from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class Trunk:
    """What later tokens need of a prefix: keys and values, recurrent states and hidden states.

    They read detached copies, in which their gradients add up. `backward` then sends those sums
    through the prefix in one pass.
    """

    length: int = 0
    _computed: dict[object, Tensor] = field(default_factory=dict)
    _detached: dict[object, Tensor] = field(default_factory=dict)

    def keep(self, name: object, tensor: Tensor) -> None:
        if name not in self._computed:  # gradient checkpointing runs a layer twice
            self._computed[name] = tensor
            self._detached[name] = tensor.detach().requires_grad_(tensor.requires_grad)

    def get(self, name: object) -> Tensor | None:
        return self._detached.get(name)

    def before(self, name: object, tensor: Tensor, dim: int) -> Tensor:
        """`tensor`, after what is kept under that name."""
        return torch.cat([self._detached[name], tensor], dim) if self.length else tensor

    def backward(self) -> None:
        """Ends the trunk's life, and frees its activations."""
        gradients = {name: t.grad for name, t in self._detached.items() if t.grad is not None}
        torch.autograd.backward([self._computed[name] for name in gradients], [*gradients.values()])
        self._computed.clear()
        self._detached.clear()
