"""Loads the weights that training starts from, in the precision in which it holds them."""

import re
from typing import TYPE_CHECKING, Any

import torch

from driftline.core import progress
from driftline.models.hardware import Hardware
from driftline.models.loading import best_device, has_bf16_gpu, load_on_cpu, model_without_weights
from driftline.models.multimodal import tower_parameters
from driftline.models.rounding import named_tensors
from driftline.training.lora import quantise
from driftline.training.ranks import Ranks

if TYPE_CHECKING:  # the GPU checks run without pydantic
    from driftline.models.policy import Policy
    from driftline.training.settings import TrainSpec

_ROUTER_LOSS = re.compile(r"aux_loss|moe_loss")


def uses_bf16(spec: "TrainSpec", hardware: Hardware | None = None) -> bool:
    # Rounding to bfloat16 hides a short run's updates from its own forward pass, and blurs every
    # log-ratio. Only a GPU gains enough speed to make up for that.
    if spec.precision != "auto":
        return spec.precision == "bfloat16"
    return has_bf16_gpu(hardware)


def load_weights(policy: "Policy", spec: "TrainSpec", device: str | None = None) -> Any:
    # Weights that are updated stay float32: small steps vanish in bfloat16.
    model = load_on_cpu(policy, "bfloat16" if spec.lora and uses_bf16(spec) else "float32")
    device = device or best_device()
    if spec.lora and spec.lora.quantize:
        quantise(model, device)
    return model.to(device)


def load_for_ranks(policy: "Policy", spec: "TrainSpec", ranks: Ranks) -> Any:
    """This rank's model. Under FSDP only the first has weights, in main memory, to send out."""
    if ranks.count == 1 or spec.launch.strategy != "fsdp":
        model = load_weights(policy, spec)
    elif ranks.is_first:
        model = load_weights(policy, spec, "cpu")
        dtypes = {name: tensor.dtype for name, tensor in named_tensors(model)}
        ranks.from_first(lambda: (type(model), model.config, dtypes))
    else:
        model = _like_the_first(policy, ranks)
    for parameter in tower_parameters(model):
        parameter.requires_grad_(False)
    if ranks.is_first and _has_router_loss(model):
        progress.say(
            "The router's auxiliary loss, which balances the experts' load, is left out: it "
            "would depend on how a step is packed and split."
        )
    return model


def _like_the_first(policy: "Policy", ranks: Ranks) -> Any:
    """The first rank's model without weights. Loading may have changed its class and its ties."""
    if policy.spec.trust_remote_code:
        model_without_weights(policy)  # imports the model's classes
    description: Any = ranks.from_first(lambda: None)
    kind, config, dtypes = description
    with torch.device("meta"):
        model = kind._from_config(config)
    for name, tensor in named_tensors(model):
        tensor.data = tensor.data.to(dtypes[name])
    return model.eval()


def _has_router_loss(model: Any) -> bool:
    settings = model.config.get_text_config().to_dict()
    is_set = any(value for name, value in settings.items() if _ROUTER_LOSS.search(name))
    # A family's dense members share its config.
    return is_set and any("expert" in type(part).__name__.lower() for part in model.modules())
