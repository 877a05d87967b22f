"""Loading a policy's weights with transformers."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM

from driftline.models.policy import Policy


def has_bf16_gpu() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


def sampling_dtype(policy: Policy) -> str:
    if policy.spec.dtype != "auto":
        return policy.spec.dtype
    return "bfloat16" if has_bf16_gpu() else "float32"


def load_model(policy: Policy, dtype: str) -> Any:
    """The policy as one plain model on the best device, with its adapter merged in."""
    if policy.spec.adapter:
        from peft import PeftModel

        base = policy.load(AutoModelForCausalLM, dtype=torch.float32)
        model = PeftModel.from_pretrained(base, policy.spec.adapter).merge_and_unload()
        for parameter in model.parameters():  # not the buffers: rotary frequencies stay float32
            parameter.data = parameter.data.to(getattr(torch, dtype))
        model.requires_grad_(True)
    else:
        model = policy.load(AutoModelForCausalLM, dtype=getattr(torch, dtype))
    return model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
