"""Finds the parts of a multimodal model that are not its language model: its towers."""

from typing import Any

from torch import nn
from transformers import MODEL_FOR_MULTIMODAL_LM_MAPPING


def is_multimodal(config: Any) -> bool:
    return type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING or config.get_text_config() is not config


def towers(model: Any) -> dict[str, nn.Module]:
    """The outermost modules that text never passes through, by name. A text model has none."""
    if not is_multimodal(model.config):
        return {}
    text = model.config.get_text_config()
    sub_configs = (getattr(model.config, name, None) for name in model.config.sub_configs)
    other_configs = {type(config) for config in sub_configs if config and config is not text}
    for_text = {
        *model.get_decoder().modules(),
        model.get_input_embeddings(),
        model.get_output_embeddings(),
    }
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if name.startswith(tuple(f"{tower}." for tower in found)):
            continue
        # Some models keep a tower inside their decoder, where only its config gives it away.
        has_other_config = type(getattr(module, "config", None)) in other_configs - {type(text)}
        if has_other_config or for_text.isdisjoint(module.modules()):
            found[name] = module
    return found


def tower_parameters(model: Any) -> set[nn.Parameter]:
    return {parameter for tower in towers(model).values() for parameter in tower.parameters()}
