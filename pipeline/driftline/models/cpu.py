"""What makes a float32 model faster on a CPU, with the same results up to rounding."""

import platform
from typing import Any

import torch
from torch import Tensor, nn

_LEAST_WEIGHTS = 2**16
"""In a smaller layer, preparing the product costs more than it saves."""
_MOST_PACKED = 2**30
"""Weights that may be held a second time."""


def speed_up_linear_layers(model: nn.Module) -> None:
    """Has oneDNN compute them. torch gives float32 to MKL, which is slower on few rows."""
    if platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available():
        return
    for layer in model.modules():
        if type(layer) is nn.Linear and _gains(layer.weight):
            layer.__class__ = _OneDnnLinear


def pack_weights(model: nn.Module) -> None:
    """Copies them in oneDNN's layout, for inference. Call it again whenever they have changed."""
    layers = [layer for layer in model.modules() if isinstance(layer, _OneDnnLinear)]
    if sum(layer.weight.numel() for layer in layers) <= _MOST_PACKED:
        for layer in layers:
            layer.packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 64)


def _gains(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _LEAST_WEIGHTS


class _OneDnnLinear(nn.Linear):
    packed: Tensor | None = None

    def forward(self, states: Tensor) -> Tensor:
        if torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling():
            return super().forward(states)
        if self.packed is not None and not torch.is_grad_enabled():
            return _product(states, self.packed, self.bias)
        output: Tensor = _Product.apply(states, self.weight, self.bias)  # type: ignore[no-untyped-call]
        return output


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(states if weight.requires_grad else None, weight)
        return _product(states, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (states, weight), [gradient] = context.saved_tensors, gradients
        of_states, of_weight, of_bias = context.needs_input_grad
        rows = gradient.flatten(end_dim=-2)
        return (
            _product(gradient, weight.T, None) if of_states else None,
            rows.T @ states.flatten(end_dim=-2) if of_weight else None,
            rows.sum(0) if of_bias else None,
        )


def _product(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(states, weight, bias, "none", [], "")
    return output
