"""Tiny random checkpoints that hold more than a dense language model, laid out as on the Hub."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from support.models import BOS, EOS, VOCABULARY, tiny_tokenizer

TEXT = {
    "vocab_size": VOCABULARY,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
}
_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_PATCHES = _VISION | {"image_size": 16, "patch_size": 8}
_QWEN_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 32,
    "patch_size": 4,
    "num_position_embeddings": 16,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
_MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
_DELTA_RULE = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "rope_parameters": _ROPE | {"partial_rotary_factor": 1.0},
}
_PER_LAYER = {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8}
MULTIMODAL = {
    "qwen3_5": {"text_config": TEXT | _DELTA_RULE, "vision_config": _QWEN_VISION},
    "qwen3_vl": {
        "text_config": TEXT | {"rope_parameters": _ROPE},
        "vision_config": _QWEN_VISION | {"deepstack_visual_indexes": [0]},
    },
    "gemma3": {"text_config": TEXT | _MIXED, "vision_config": _PATCHES, "mm_tokens_per_image": 4},
    "gemma4": {
        "text_config": TEXT | _MIXED | _PER_LAYER | {"global_head_dim": 8},
        "vision_config": _VISION
        | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
    },
    "mistral3": {
        "text_config": TEXT | {"model_type": "mistral", "sliding_window": None},
        "vision_config": _PATCHES | {"model_type": "pixtral", "head_dim": 8},
    },
    "llama4": {
        "text_config": TEXT | {"intermediate_size_mlp": 64, "num_local_experts": 2},
        "vision_config": _PATCHES
        | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    },
}
PROCESSOR_FILES = {
    "preprocessor_config.json": {"image_mean": [0.1, 0.2, 0.3]},
    "video_preprocessor_config.json": {"fps": 3},
}


_TWO_OF_FOUR = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.01}
TEXT_ONLY = {
    "gpt_oss": TEXT | _MIXED | _TWO_OF_FOUR | {"num_local_experts": 4},
    "qwen3_moe": TEXT | _TWO_OF_FOUR | {"num_experts": 4, "moe_intermediate_size": 16},
    "mamba": {k: TEXT[k] for k in list(TEXT)[:5]} | {"num_hidden_layers": 2, "state_size": 4},
}


def save_checkpoint(folder, model_type, **changes):
    """In bfloat16. The changes are to the language model's settings."""
    settings = copy.deepcopy((MULTIMODAL | TEXT_ONLY)[model_type])
    settings.get("text_config", settings).update(changes)
    loader = AutoModelForImageTextToText if model_type in MULTIMODAL else AutoModelForCausalLM
    torch.manual_seed(0)
    model = loader.from_config(AutoConfig.for_model(model_type, **settings))
    with torch.no_grad():  # the padding row starts at zero, and it is also the EOS
        model.get_input_embeddings().weight[EOS].normal_(std=0.2)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    for name, contents in PROCESSOR_FILES.items() if model_type in MULTIMODAL else ():
        (folder / name).write_text(json.dumps(contents))
    return folder


def tensors_in(folder):
    return load_file(folder / "model.safetensors")


def rewrite(folder, tensors, **config):
    """Replaces a checkpoint's tensors, and some of its settings."""
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}  # they map the old file
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))


def save_mxfp4(folder):
    """gpt-oss as it ships: each expert's weights are 4 bits, with one scale for every 32."""
    tensors = tensors_in(save_checkpoint(folder, "gpt_oss"))
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        groups = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full(groups, 123, dtype=torch.uint8)
    rewrite(folder, tensors, quantization_config={"quant_method": "mxfp4"})
    return folder
