"""Merges a LoRA adapter into a model without changing what the two compute together."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import PeftModel, load_peft_weights
from transformers import AutoModelForCausalLM

from driftline.models.multimodal import is_multimodal
from driftline.models.packing import decoder_of


def merge_adapter(model: Any, adapter: str) -> None:
    """Changes the model in place. Raises ValueError or RuntimeError if the adapter does not fit."""
    with _head_untied(model):
        target = _language_model_alone(model) if _is_for_text_alone(model, adapter) else model
        merged = PeftModel.from_pretrained(target, adapter).merge_and_unload()
        model.set_output_embeddings(merged.get_output_embeddings())  # an adapter may replace it


@contextmanager
def _head_untied(model: Any) -> Iterator[None]:
    """Unties the LM head during a merge, or an adapter on the embeddings would change it too."""
    head = model.get_output_embeddings()
    if head.weight is not model.get_input_embeddings().weight:
        yield
        return
    head.weight = torch.nn.Parameter(head.weight.detach().clone())
    yield
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    stays_tied = torch.equal(head.weight, embeddings.weight)
    if stays_tied:
        head.weight = embeddings.weight
    for config in (model.config, model.config.get_text_config()):
        if hasattr(config, "tie_word_embeddings"):
            config.tie_word_embeddings = stays_tied


def _is_for_text_alone(model: Any, adapter: str) -> bool:
    """Whether the adapter was trained on only the language model of a multimodal checkpoint."""
    if not is_multimodal(model.config) or (path := _path_of_decoder(model)) == "model":
        return False
    parts = model.get_submodule(path).named_children()
    starts = tuple(f"base_model.model.model.{name}." for name, _ in parts)
    return any(key.startswith(starts) for key in load_peft_weights(adapter, device="cpu"))


def _language_model_alone(model: Any) -> Any:
    """A causal LM that shares the model's modules, under the names that the adapter uses."""
    with torch.device("meta"):
        alone = AutoModelForCausalLM.from_config(copy.deepcopy(model.config.get_text_config()))
    alone.set_submodule(_path_of_decoder(alone), decoder_of(model))
    alone.set_output_embeddings(model.get_output_embeddings())
    return alone


def _path_of_decoder(model: Any) -> str:
    decoder = decoder_of(model)
    return str(next(path for path, module in model.named_modules() if module is decoder))
