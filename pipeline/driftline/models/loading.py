"""Loads a policy's weights with transformers, and merges any LoRA adapter into them."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    GenerationConfig,
)
from transformers.quantizers import AutoQuantizationConfig

from driftline.core.errors import BadInputError, one_line
from driftline.models.multimodal import is_multimodal
from driftline.models.packing import decoder_of
from driftline.models.rounding import declare_dtype, rounded_tensors

if TYPE_CHECKING:  # the GPU checks run without pydantic
    from driftline.models.hardware import Hardware
    from driftline.models.policy import Policy


def has_bf16_gpu(hardware: "Hardware | None" = None) -> bool:
    """Whether the described hardware has one, or else this machine."""
    if hardware:
        return hardware.has_bf16
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


def sampling_dtype(policy: "Policy", hardware: "Hardware | None" = None) -> str:
    if policy.spec.dtype != "auto":
        return policy.spec.dtype
    has_bf16 = has_bf16_gpu(hardware)
    return "bfloat16" if has_bf16 else "float32"


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def load_model(policy: "Policy", dtype: str) -> Any:
    """Loads the policy for inference, on a GPU if there is one, with any adapter merged in."""
    # Only a GPU has kernels that run quantised checkpoints.
    return load_on_cpu(policy, dtype, dequantise=best_device() == "cpu").to(best_device())


def load_on_cpu(policy: "Policy", dtype: str, *, dequantise: bool = True) -> Any:
    wanted = getattr(torch, dtype)
    if not policy.spec.adapter and (policy.rounds_to_nearest or not needs_rounding(policy, dtype)):
        return _load_base(policy, wanted, dequantise).eval()
    model = load_in_float32(policy)
    if wanted != torch.float32:
        for tensor, rounded in rounded_tensors(model, wanted):
            tensor.data = tensor.data.to(wanted) if policy.rounds_to_nearest else rounded
        declare_dtype(model.config, wanted)
    return model.eval()


def needs_rounding(policy: "Policy", dtype: str) -> bool:
    """Whether the policy's files hold float32 weights that are to be used in fewer bits."""
    if dtype == "float32":
        return False
    config = policy.load(AutoConfig)
    stored = config.dtype or config.get_text_config().dtype
    return stored == torch.float32 and not quantisation_of(config)


def load_in_float32(policy: "Policy", further_adapter: Path | None = None) -> Any:
    """Loads the policy on the CPU, and merges its adapter and `further_adapter` in float32."""
    model = _load_base(policy, torch.float32)
    for adapter in filter(None, (policy.spec.adapter, further_adapter)):
        try:
            _merge_adapter(model, str(adapter))
        except (ValueError, RuntimeError) as error:
            raise BadInputError(
                f"The adapter {adapter} does not fit {policy.spec.model} ({one_line(error)}). Set "
                "policy.model to the model that it was trained on."
            ) from error
    return model.requires_grad_(True)


def model_without_weights(policy: "Policy") -> Any:
    """The modules that `load_model` would give, on the meta device. Reads only the config."""
    config = policy.load(AutoConfig)
    try:
        with torch.device("meta"):
            model = _auto_class(config).from_config(
                config, dtype=torch.float32, trust_remote_code=policy.spec.trust_remote_code
            )
    except (ValueError, ImportError) as error:
        raise BadInputError(
            f"{policy.setting}: {policy.spec.model} is a {config.model_type} model, which "
            f"transformers cannot build as a language model ({one_line(error)})."
        ) from error
    return model.eval()


def quantisation_of(config: Any) -> dict[str, Any] | None:
    parts = (config, config.get_text_config())
    return next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), None)


def _auto_class(config: Any) -> Any:
    """The Auto class that loads the whole checkpoint. The causal-LM class drops its towers."""
    has_own_code = AutoModelForCausalLM.__name__ in getattr(config, "auto_map", {})
    if has_own_code or config.is_encoder_decoder:
        return AutoModelForCausalLM
    has_towers = type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING
    return AutoModelForMultimodalLM if has_towers else AutoModelForCausalLM


def _load_base(policy: "Policy", dtype: torch.dtype, dequantise: bool = True) -> Any:
    config = policy.load(AutoConfig)
    options = {"dtype": dtype, "output_loading_info": True}
    if dequantise:
        options |= _dequantising(config)
    loader = _auto_class(config)
    model, report = policy.load(loader, **options)
    has_text_class = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    if report["missing_keys"] and loader is not AutoModelForCausalLM and has_text_class:
        del model  # some checkpoints keep a multimodal config, but only the language model
        model, report = policy.load(AutoModelForCausalLM, **options)
    if missing := sorted(report["missing_keys"]):  # transformers would fill them at random
        raise BadInputError(
            f"{policy.setting}: {policy.spec.model} lacks {len(missing)} weight(s), such as "
            f"{missing[0]}. Name a complete causal language model."
        )
    if "quantization_config" in options:
        _finish_dequantising(model, dtype)
    try:
        model.generation_config.validate(strict=True)
    except ValueError:  # transformers loads a config that contradicts itself, but will not save it
        names = ("bos_token_id", "eos_token_id", "pad_token_id")
        ids = {name: getattr(model.generation_config, name) for name in names}
        model.generation_config = GenerationConfig(**ids)
    return model


def _dequantising(config: Any) -> dict[str, Any]:
    """The options that dequantise a checkpoint on loading, for formats such as MXFP4 and FP8."""
    if stored := quantisation_of(config):
        with suppress(ValueError, ImportError):  # an unknown format is for the loader to report
            quantisation = AutoQuantizationConfig.from_dict(dict(stored))
            if hasattr(quantisation, "dequantize"):
                quantisation.dequantize = True
                return {"quantization_config": quantisation}
    return {}


def _finish_dequantising(model: Any, dtype: torch.dtype) -> None:
    """transformers 5.19 unpacks to bfloat16 only, and would save under the packed names."""
    model._weight_conversions = None
    for parameter in model.parameters():
        if parameter.dtype == torch.bfloat16:
            parameter.data = parameter.data.to(dtype)


def _merge_adapter(model: Any, adapter: str) -> None:
    """Changes the model in place. Raises ValueError or RuntimeError if the adapter does not fit."""
    from peft import PeftModel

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
    from peft import load_peft_weights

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
