"""A recipe's LoRA settings as PEFT's."""

from typing import Any

import torch
from peft import LoraConfig, get_peft_model

from driftline.errors import BadInputError, one_line
from driftline.models.loading import model_without_weights
from driftline.models.policy import Policy
from driftline.training.settings import TrainSpec


def check_lora(policy: Policy, spec: TrainSpec) -> None:
    """Tries the adapter's settings on a model without weights."""
    model = model_without_weights(policy)
    with torch.device("meta"):
        try:
            adapted = get_peft_model(model, lora_config(spec))
        except ValueError as error:
            raise BadInputError(f"train.lora.target_modules: {one_line(error)}") from error
    if hasattr(adapted.get_output_embeddings(), "base_layer"):
        raise BadInputError(
            "train.lora.target_modules: TRL cannot adapt the output head. Remove it."
        )


def lora_config(spec: TrainSpec) -> Any:
    if spec.lora is None:
        return None
    return LoraConfig(
        r=spec.lora.rank,
        lora_alpha=spec.lora.alpha,
        target_modules=spec.lora.target_modules,
        task_type="CAUSAL_LM",
    )
