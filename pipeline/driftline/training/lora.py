"""Adds a recipe's LoRA adapter to a model, and quantises the frozen weights for QLoRA."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from peft import LoraConfig, get_peft_model
from torch import nn

from driftline.core.errors import BadInputError, one_line, require_extra
from driftline.models.loading import model_without_weights
from driftline.models.multimodal import towers
from driftline.models.shape import expert_weights

if TYPE_CHECKING:  # the GPU checks run without pydantic
    from driftline.models.policy import Policy
    from driftline.training.settings import LoraSpec, TrainSpec

_ALL_LINEAR = "all-linear"


def check_lora(policy: "Policy", spec: "TrainSpec") -> None:
    """Tries the adapter's settings on a model without weights."""
    assert spec.lora
    if spec.lora.quantize:
        require_extra("bitsandbytes", "qlora", "train.lora.quantize")
    model = model_without_weights(policy)
    with torch.device("meta"):
        adapted = with_adapter(model, spec.lora)
    if hasattr(adapted.get_output_embeddings(), "base_layer"):
        raise BadInputError(
            "train.lora.target_modules: TRL cannot adapt the output head. Remove it."
        )


def with_adapter(model: Any, lora: "LoraSpec") -> Any:
    """PEFT's wrapper around the model, into which it puts the adapter's layers."""
    try:
        return get_peft_model(model, _lora_config(lora, model))
    except ValueError as error:
        raise BadInputError(f"train.lora.target_modules: {one_line(error)}") from error


def quantisable_layers(model: Any) -> dict[str, nn.Linear]:
    """The language model's linear layers by name, but the head and those that LoRA cannot take."""
    left_out = (*towers(model), *_unadaptable_layers(model))
    return {
        name: layer
        for name, layer in model.named_modules()
        if type(layer) is nn.Linear and layer is not model.get_output_embeddings()
        if not f"{name}.".startswith(tuple(f"{other}." for other in left_out))
    }


def quantise(model: Any, device: str) -> None:
    """Moves the quantisable layers to the device as 4-bit NormalFloat, one at a time.

    transformers can do so only while it reads a checkpoint, which is before we merge or round.
    """
    from bitsandbytes.nn import Linear4bit, Params4bit

    for name, layer in quantisable_layers(model).items():
        shape, dtype = (layer.in_features, layer.out_features), layer.weight.dtype
        small = Linear4bit(*shape, bias=False, compute_dtype=dtype, quant_type="nf4", device="meta")
        # With AVX512-BF16, validation would repack the weights for good, for inference alone.
        small.support_avx512bf16_for_cpu = False
        small.weight = Params4bit(layer.weight.detach(), quant_type="nf4", module=small)
        small.bias = layer.bias
        model.set_submodule(name, small.to(device))


def _lora_config(lora: "LoraSpec", model: Any) -> Any:
    """A config that skips vision and audio towers, and also adapts MoE experts' stacked weights."""
    targets = lora.target_modules
    excluded = list(towers(model))
    if targets == _ALL_LINEAR:
        excluded += _unadaptable_layers(model)
    outside = rf"({'|'.join(map(re.escape, excluded))})(\..+)?" if excluded else None
    experts = [
        name
        for name, _ in expert_weights(model)
        if _is_target(name, targets) and not (outside and re.fullmatch(outside, name))
    ]
    return LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=targets,
        target_parameters=experts or None,
        exclude_modules=outside,
        task_type="CAUSAL_LM",
    )


def _is_target(name: str, targets: str | list[str]) -> bool:
    """PEFT's rule for modules: a string is a pattern, and a list holds the ends of names."""
    if isinstance(targets, str):
        return targets == _ALL_LINEAR or bool(re.fullmatch(targets, name))
    return any(f".{name}".endswith(f".{target}") for target in targets)


def _unadaptable_layers(model: Any) -> Iterator[str]:
    """Names the linear layers on which an adapter would fail or have no effect."""
    for path, module in model.named_modules():
        if isinstance(module, nn.Linear) and hasattr(module, "top_k"):
            yield path  # a router, which returns its choices as well as the product
        elif all(hasattr(module, name) for name in ("A_log", "D", "out_proj")):
            yield f"{path}.out_proj"  # Mamba's kernel reads the weight, and so skips an adapter
