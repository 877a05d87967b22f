"""Loading a policy's weights with transformers."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import (
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    GenerationConfig,
)

from driftline.errors import BadInputError, one_line

if TYPE_CHECKING:  # the GPU checks run without pydantic
    from driftline.models.policy import Policy


def has_bf16_gpu() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


def sampling_dtype(policy: "Policy") -> str:
    if policy.spec.dtype != "auto":
        return policy.spec.dtype
    return "bfloat16" if has_bf16_gpu() else "float32"


def load_model(policy: "Policy", dtype: str) -> Any:
    """The policy as one plain model on the best device, with its adapter merged in."""
    if policy.spec.adapter:
        model = with_adapters(policy)
        for parameter in model.parameters():  # not the buffers: rotary frequencies stay float32
            parameter.data = parameter.data.to(getattr(torch, dtype))
    else:
        model = _load_base(policy, getattr(torch, dtype))
    return model.to("cuda" if torch.cuda.is_available() else "cpu").eval()


def model_without_weights(policy: "Policy") -> Any:
    """The modules that `load_model` would give, on the meta device. Reads only the config."""
    config = policy.load(AutoConfig)
    try:
        with torch.device("meta"):
            model = _auto_class(config).from_config(
                config, dtype=torch.float32, trust_remote_code=policy.spec.trust_remote_code
            )
    except ValueError as error:
        raise BadInputError(
            f"{policy.setting}: {policy.spec.model} is a {config.model_type} model, which "
            f"transformers cannot build as a language model ({one_line(error)})."
        ) from error
    return model.eval()


def with_adapters(policy: "Policy", further: Path | None = None) -> Any:
    """The policy with its own adapter and a further one merged in, in float32 so none is lost."""
    from peft import PeftModel

    model = _load_base(policy, torch.float32)
    for adapter in filter(None, (policy.spec.adapter, further)):
        try:
            model = PeftModel.from_pretrained(model, str(adapter)).merge_and_unload()
        except (ValueError, RuntimeError) as error:
            raise BadInputError(
                f"The adapter {adapter} does not fit {policy.spec.model} ({one_line(error)}). Set "
                "policy.model to the model that it was trained on."
            ) from error
    return model.requires_grad_(True)


def _auto_class(config: Any) -> Any:
    """The loader that keeps all of a checkpoint. The causal one drops a vision or audio tower."""
    has_own_code = AutoModelForCausalLM.__name__ in getattr(config, "auto_map", {})
    if has_own_code or config.is_encoder_decoder:
        return AutoModelForCausalLM
    is_multimodal = type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING
    return AutoModelForMultimodalLM if is_multimodal else AutoModelForCausalLM


def _load_base(policy: "Policy", dtype: torch.dtype) -> Any:
    loader = _auto_class(policy.load(AutoConfig))
    model, report = policy.load(loader, dtype=dtype, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):  # transformers would fill them at random
        raise BadInputError(
            f"{policy.setting}: {policy.spec.model} lacks {len(missing)} weight(s), such as "
            f"{missing[0]}. Name a complete causal language model."
        )
    try:
        model.generation_config.validate(strict=True)
    except ValueError:  # transformers loads a config that contradicts itself, but will not save it
        names = ("bos_token_id", "eos_token_id", "pad_token_id")
        ids = {name: getattr(model.generation_config, name) for name in names}
        model.generation_config = GenerationConfig(**ids)
    return model
