"""Tiny random checkpoints that hold more than a dense language model, laid out as on the Hub."""

import json

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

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


def save_multimodal(folder, model_type, dtype=torch.bfloat16):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **json.loads(json.dumps(MULTIMODAL[model_type])))
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():  # the padding row starts at zero, and it is also the EOS
        model.get_input_embeddings().weight[EOS].normal_(std=0.2)
    model.to(dtype).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    for name, settings in PROCESSOR_FILES.items():
        (folder / name).write_text(json.dumps(settings))
    return folder
