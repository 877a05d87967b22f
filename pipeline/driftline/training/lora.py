"""Turns a recipe's LoRA settings into a PEFT config."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import nn

from driftline.core.errors import BadInputError, one_line
from driftline.models.loading import model_without_weights
from driftline.models.multimodal import towers
from driftline.models.policy import Policy
from driftline.training.settings import TrainSpec

_ALL_LINEAR = "all-linear"


def check_lora(policy: Policy, spec: TrainSpec) -> None:
    """Tries the adapter's settings on a model without weights."""
    model = model_without_weights(policy)
    with torch.device("meta"):
        try:
            adapted = get_peft_model(model, lora_config(spec, model))
        except ValueError as error:
            raise BadInputError(f"train.lora.target_modules: {one_line(error)}") from error
    if hasattr(adapted.get_output_embeddings(), "base_layer"):
        raise BadInputError(
            "train.lora.target_modules: TRL cannot adapt the output head. Remove it."
        )


def lora_config(spec: TrainSpec, model: Any) -> Any:
    """A config that skips vision and audio towers, and also adapts MoE experts' stacked weights."""
    if spec.lora is None:
        return None
    targets = spec.lora.target_modules
    excluded = list(towers(model))
    if targets == _ALL_LINEAR:
        excluded += _unadaptable_layers(model)
    outside = rf"({'|'.join(map(re.escape, excluded))})(\..+)?" if excluded else None
    experts = [
        name
        for name in _expert_weights(model)
        if _is_target(name, targets) and not (outside and re.fullmatch(outside, name))
    ]
    return LoraConfig(
        r=spec.lora.rank,
        lora_alpha=spec.lora.alpha,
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


def _expert_weights(model: Any) -> Iterator[str]:
    """Names the MoE experts' weights: one stack of matrices per projection, in no linear layer."""
    for path, module in model.named_modules():
        for name, weight in module.named_parameters(prefix=path, recurse=False):
            if weight.ndim == 3 and len(weight) == getattr(module, "num_experts", None):
                yield name


def _unadaptable_layers(model: Any) -> Iterator[str]:
    """Names the linear layers on which an adapter would fail or have no effect."""
    for path, module in model.named_modules():
        if isinstance(module, nn.Linear) and hasattr(module, "top_k"):
            yield path  # a router, which returns its choices as well as the product
        elif all(hasattr(module, name) for name in ("A_log", "D", "out_proj")):
            yield f"{path}.out_proj"  # Mamba's kernel reads the weight, and so skips an adapter
