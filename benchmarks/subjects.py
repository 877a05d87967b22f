"""The models that the training benchmarks train."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SMALL = {
    "vocab_size": 49_152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
_A_FIFTH_OF_SMALL = _SMALL | {"vocab_size": 49_152 // 5, "num_hidden_layers": 30 // 5}
"""Attention, the other layers and the output head keep their shares of the arithmetic."""
_QWEN_2_5_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
_QWEN_2_5_HEADS = ("num_attention_heads", "num_key_value_heads", "tie_word_embeddings")
_QWEN_2_5 = {
    "0.5B": (151_936, 896, 4864, 24, 14, 2, True),
    "1.5B": (151_936, 1536, 8960, 28, 12, 2, True),
    "3B": (151_936, 2048, 11_008, 36, 16, 2, True),
    "7B": (152_064, 3584, 18_944, 28, 28, 4, False),
}
_GEMMA_3_1B_IN_PART = {
    "vocab_size": 262_144 * 6 // 26,
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 128,  # not its own 512, which the rows would never reach
}
_QWEN_3_5_0_8B_IN_PART = {
    "vocab_size": 248_320 * 4 // 24,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
}


@dataclass(frozen=True)
class Subject:
    """Without a `shape`, `name` is on the Hub. On a GPU it trains in mixed precision."""

    name: str
    family: str = "llama"
    shape: Mapping[str, int] | None = None
    on_gpu: bool = False

    @property
    def device(self) -> str:
        return "cuda" if self.on_gpu else "cpu"

    def load(self, dtype: torch.dtype = torch.float32, device: str | None = None) -> Any:
        if self.shape is None:
            return AutoModelForCausalLM.from_pretrained(self.name, dtype=dtype)
        torch.manual_seed(0)
        config = AutoConfig.for_model(self.family, **{"tie_word_embeddings": True, **self.shape})
        with torch.device(device or self.device):
            return AutoModelForCausalLM.from_config(config, dtype=dtype)


def qwen(size: str, on_gpu: bool = True) -> Subject:
    shape = dict(zip(_QWEN_2_5_SIZES + _QWEN_2_5_HEADS, _QWEN_2_5[size], strict=True))
    return Subject(f"Qwen2.5-{size}'s shape", "qwen2", shape, on_gpu)


PRETRAINED = Subject(SMALL)
WHOLE = Subject("SmolLM2-135M's shape", shape=_SMALL)
FIFTH = Subject("SmolLM2-135M with a fifth of its layers and vocabulary", shape=_A_FIFTH_OF_SMALL)
GRANITE = Subject("ibm-granite/granite-4.0-350m")
WINDOWED = Subject("6 of Gemma 3 1B's 26 layers", "gemma3_text", _GEMMA_3_1B_IN_PART)
HYBRID = Subject("4 of Qwen3.5-0.8B's 24 layers", "qwen3_5_text", _QWEN_3_5_0_8B_IN_PART)
LARGE = qwen("1.5B")


def padding_tokenizer() -> Any:
    """Rows come as ids, so a trainer needs only to know what to pad with."""
    core = Tokenizer(models.WordLevel({"<end>": 0}, unk_token="<end>"))
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<end>")
