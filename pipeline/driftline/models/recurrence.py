"""Makes short convolutions, delta rules and Mamba's scans work on a packed row.

transformers gives every model that has such layers a copy of the same few kernels, under the same
names, in its modelling file. Each is wrapped there so that, while a layout is current, it runs
along that layout's sequences. At any other time the wrapper only calls the kernel.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus
from transformers.activations import ACT2FN

from driftline.models.layout import Layout, current_layout

Kernel = Callable[..., Any]
_USUAL_CHUNK = 64


def follow_layouts(model: Any) -> None:
    """Wraps the kernels that the model's layers call, so that they follow the current layout."""
    for file in _modelling_files(model):
        for name, (packed, _) in _KERNELS.items():
            if (kernel := getattr(file, name, None)) and not isinstance(kernel, _Wrapped):
                setattr(file, name, _Wrapped(kernel, packed))


def recurrent_layers(model: Any) -> list[str]:
    """The kinds of layer in the model that carry a state from token to token, and can be packed."""
    # Each of them starts with a convolution, and a hybrid family may have members with none.
    if not any(isinstance(module, torch.nn.Conv1d) for module in model.modules()):
        return []
    defined = {name for file in _modelling_files(model) for name in vars(file)}
    return [kind for name, (_, kind) in _KERNELS.items() if kind and name in defined]


def _modelling_files(model: Any) -> set[ModuleType]:
    return {sys.modules[type(module).__module__] for module in model.modules()}


@dataclass(frozen=True)
class _Wrapped:
    kernel: Kernel
    packed: Callable[..., Any]

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if (layout := current_layout.get()) is None:
            return self.kernel(*arguments, **options)
        return self.packed(layout, self.kernel, *arguments, **options)


def _convolution(
    layout: Layout,
    kernel: Kernel,
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **_: Any,
) -> Tensor:
    """A causal depthwise convolution on [1, channel, token]."""
    output = (layout.windows(inputs[0].T, weight.shape[-1]) * weight.T).sum(1)
    output = output if bias is None else output + bias
    output = ACT2FN[activation](output) if activation else output
    return output.T[None].to(inputs.dtype)


def _delta_rule(
    layout: Layout, kernel: Kernel, *projections: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """`projections` are the queries, keys and values."""

    def recurrence(inputs: list[Tensor], state: Tensor | None) -> Any:
        *projections, g, beta = inputs
        own = {"g": g, "beta": beta, "initial_state": state, "output_final_state": True}
        return kernel(*projections, **options | own | _fitted_chunk(g))

    return layout.scan(recurrence, [*projections, g, beta]), None


def _mamba2_scan(layout: Layout, kernel: Kernel, *tensors: Tensor, **options: Any) -> Any:
    x, dt, a, b, c = tensors

    def recurrence(inputs: list[Tensor], state: Tensor | None) -> Any:
        x, dt, b, c = inputs
        own = {"initial_states": state, "return_final_states": True}
        return kernel(x, dt, a, b, c, **options | own | _fitted_chunk(x))

    output = layout.scan(recurrence, [x, dt, b, c])
    return (output, None) if options.get("return_final_states") else output


def _mamba_scan(layout: Layout, kernel: Kernel, *tensors: Tensor, z: Tensor, **options: Any) -> Any:
    """Mamba's selective scan, on tensors of [batch, channel, token]."""
    x, dt, a, b, c = tensors

    def recurrence(inputs: list[Tensor], state: Tensor | None) -> Any:
        x, dt, b, c, z = (tensor.mT for tensor in inputs)
        output, last = kernel(x, dt, a, b, c, z=z, **options | {"return_last_state": True})
        if state is None:
            return output.mT, last
        # This kernel always starts from zero. The scan is linear, so what remains of an earlier
        # state can be added afterwards.
        steps = dt if (bias := options.get("delta_bias")) is None else dt + bias[:, None]
        elapsed = (softplus(steps) if options.get("delta_softplus") else steps).float().cumsum(-1)
        remains = state[:, :, None] * torch.exp(a[:, None] * elapsed[..., None])
        output = output + (remains * c.mT[:, None]).sum(-1).to(output.dtype) * silu(z)
        return output.mT, last + remains[:, :, -1]

    output = layout.scan(recurrence, [tensor.mT for tensor in (x, dt, b, c, z)]).mT
    return (output, None) if options.get("return_last_state") else output


def _unavailable(*_: Any, **__: Any) -> None:
    """Replaces a fused kernel. When it returns None, the layer calls the separate kernels."""


def _fitted_chunk(inputs: Tensor) -> dict[str, int]:
    """Shrinks the chunk size to a short input, since torch's kernels pad to whole chunks."""
    return {"chunk_size": min(inputs.shape[1], _USUAL_CHUNK)} if inputs.is_cpu else {}


_KERNELS: dict[str, tuple[Kernel, str | None]] = {
    "causal_conv1d_fn": (_convolution, "short convolutions"),
    "torch_chunk_gated_delta_rule": (_delta_rule, "the gated delta rule"),
    "chunk_kimi_delta_attention": (_delta_rule, "Kimi's delta rule"),
    "mamba2_chunk_scan": (_mamba2_scan, "Mamba-2 layers"),
    "mamba_selective_scan": (_mamba_scan, "Mamba layers"),
    "mamba2_split_conv1d_scan_combined": (_unavailable, None),
    "mamba_inner_fn": (_unavailable, None),
}
"""By transformers' name for a kernel: its packed version, and the kind of layer that calls it."""
