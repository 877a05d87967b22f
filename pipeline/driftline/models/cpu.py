"""Speeds up a float32 model's linear layers on x86 CPUs. Results agree up to rounding."""

import platform
from typing import Any

import torch
from torch import Tensor, nn

_MIN_WEIGHTS = 2**16
"""In a layer with fewer weights, oneDNN's set-up costs more than it saves."""
_MAX_PACKED = 2**30
"""The most weights to keep a second, packed copy of."""


def speed_up_linear_layers(model: nn.Module) -> None:
    """Switches linear layers to oneDNN. torch uses MKL for float32, which is slower on few rows."""
    if platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available():
        return
    for layer in model.modules():
        if type(layer) is nn.Linear and _suits_onednn(layer.weight):
            layer.__class__ = _OneDnnLinear


def pack_weights(model: nn.Module) -> None:
    """Copies the weights into oneDNN's layout for inference. Call it again after they change."""
    layers = [layer for layer in model.modules() if isinstance(layer, _OneDnnLinear)]
    if sum(layer.weight.numel() for layer in layers) <= _MAX_PACKED:
        for layer in layers:
            layer.packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 64)


def _suits_onednn(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _MIN_WEIGHTS


class _OneDnnLinear(nn.Linear):
    packed: Tensor | None = None

    def forward(self, states: Tensor) -> Tensor:
        if torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling():
            return super().forward(states)
        if self.packed is not None and not torch.is_grad_enabled():
            return _linear(states, self.packed, self.bias)
        output: Tensor = _LinearFunction.apply(states, self.weight, self.bias)  # type: ignore[no-untyped-call]
        return output


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(states if weight.requires_grad else None, weight)
        return _linear(states, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (states, weight), [gradient] = context.saved_tensors, gradients
        of_states, of_weight, of_bias = context.needs_input_grad
        rows = gradient.flatten(end_dim=-2)
        return (
            _linear(gradient, weight.T, None) if of_states else None,
            rows.T @ states.flatten(end_dim=-2) if of_weight else None,
            rows.sum(0) if of_bias else None,
        )


def _linear(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(states, weight, bias, "none", [], "")
    return output
