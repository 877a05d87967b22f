"""Loading a policy's weights with transformers."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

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


def _load_base(policy: "Policy", dtype: torch.dtype) -> Any:
    model, report = policy.load(AutoModelForCausalLM, dtype=dtype, output_loading_info=True)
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
