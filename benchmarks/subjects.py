"""The models that the training benchmarks train."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_A_FIFTH_OF_SMALL = {
    "vocab_size": 49_152 // 5,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30 // 5,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
"""Attention, the other layers and the output head keep their shares of the arithmetic."""
_QWEN_2_5_1_5B = {
    "vocab_size": 151_936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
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

    def load(self) -> Any:
        if self.shape is None:
            return AutoModelForCausalLM.from_pretrained(self.name, dtype=torch.float32)
        torch.manual_seed(0)
        config = AutoConfig.for_model(self.family, **self.shape, tie_word_embeddings=True)
        with torch.device("cuda" if self.on_gpu else "cpu"):
            return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


PRETRAINED = Subject(SMALL)
FIFTH = Subject("SmolLM2-135M with a fifth of its layers and vocabulary", shape=_A_FIFTH_OF_SMALL)
GRANITE = Subject("ibm-granite/granite-4.0-350m")
WINDOWED = Subject("6 of Gemma 3 1B's 26 layers", "gemma3_text", _GEMMA_3_1B_IN_PART)
HYBRID = Subject("4 of Qwen3.5-0.8B's 24 layers", "qwen3_5_text", _QWEN_3_5_0_8B_IN_PART)
LARGE = Subject("Qwen2.5-1.5B's shape", "qwen2", _QWEN_2_5_1_5B, on_gpu=True)


def padding_tokenizer() -> Any:
    """Rows come as ids, so a trainer needs only to know what to pad with."""
    core = Tokenizer(models.WordLevel({"<end>": 0}, unk_token="<end>"))
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<end>")
