"""The sizes that decide a model's memory and arithmetic, read off its modules. Needs no weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from driftline.models.multimodal import towers
from driftline.models.packing import attends, has_a_window


@dataclass(frozen=True)
class Shape:
    parameters: int
    hidden: int
    layers: int
    vocabulary: int
    inputs: int
    """The widths of the inputs of all linear layers that a token passes, but the head, added up."""
    outputs: int
    products: int
    """The weights of those layers, each of which is multiplied once for a token."""
    cached: int
    """The keys and values that a sampler keeps for a token, in numbers."""
    windowed: int
    """Those of them that belong to layers with a sliding window."""
    window: int

    @classmethod
    def of(cls, model: Any) -> "Shape":
        config = model.config.get_text_config()
        other = {module for tower in towers(model).values() for module in tower.modules()}
        other.add(model.get_output_embeddings())
        own = [module for module in model.modules() if module not in other]
        widths = [(m.in_features, m.out_features) for m in own if isinstance(m, nn.Linear)]
        widths += [(m.nx, m.nf) for m in own if isinstance(m, Conv1D)]  # GPT-2's linear layers
        chosen = getattr(config, "num_experts_per_tok", None) or 2
        # Families store a stack either way round, and the two widths weigh about the same.
        widths += [(w.shape[2], w.shape[1]) for _, w in expert_weights(model)] * chosen
        vocabulary, hidden = model.get_output_embeddings().weight.shape
        kinds = getattr(config, "layer_types", None) or ["attention"] * config.num_hidden_layers
        cached = _cached_in_a_layer(config, hidden)
        return cls(
            parameters=sum(weight.numel() for weight in model.parameters()),
            hidden=hidden,
            layers=config.num_hidden_layers,
            vocabulary=vocabulary,
            inputs=sum(width for width, _ in widths),
            outputs=sum(width for _, width in widths),
            products=sum(inputs * outputs for inputs, outputs in widths),
            cached=sum(map(attends, kinds)) * cached,
            windowed=sum(map(has_a_window, kinds)) * cached,
            window=getattr(config, "sliding_window", None) or 0,
        )

    @property
    def head(self) -> int:
        return self.vocabulary * self.hidden


def expert_weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    """The MoE experts' weights by name: a stack of matrices per projection, in no linear layer."""
    for path, module in model.named_modules():
        for name, weight in module.named_parameters(prefix=path, recurse=False):
            if weight.ndim == 3 and len(weight) == getattr(module, "num_experts", None):
                yield name, weight


def _cached_in_a_layer(config: Any, hidden: int) -> int:
    if latent := getattr(config, "kv_lora_rank", None):
        return int(latent + config.qk_rope_head_dim)
    heads = getattr(config, "num_attention_heads", 0)
    width = getattr(config, "head_dim", None) or hidden // max(1, heads)
    return int(2 * (getattr(config, "num_key_value_heads", None) or heads) * width)
