"""Several output heads on one body. They are linear, so any mix of them is one ordinary head."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

_NOISE = 0.001


class Heads(nn.Module):
    """Takes the place of a model's head. All are one parameter, so every rank has its gradient."""

    def __init__(self, head: nn.Linear, mix: Mapping[str, float]) -> None:
        super().__init__()
        copies = head.weight.detach().repeat(len(mix), 1, 1)
        self.weights = nn.Parameter(copies + _NOISE * torch.randn_like(copies))
        self.bias, self.mix = head.bias, mix
        self.active = 0
        """It must stay until the backward pass is done, which may compute the logits again."""

    @property
    def weight(self) -> Tensor:
        return self.weights[self.active]

    def forward(self, states: Tensor) -> Tensor:
        return nn.functional.linear(states, self.weight, self.bias)


def add_heads(model: Any, mix: Mapping[str, float]) -> None:
    """Also unties the head from the input embeddings, for good."""
    model.set_output_embeddings(Heads(model.get_output_embeddings(), mix))
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)


@contextmanager
def with_one_head(model: Any, folder: Path) -> Iterator[None]:
    """While it lasts, a model with `Heads` has their mix. They are saved too, to be mixed anew."""
    if not isinstance(heads := model.get_output_embeddings(), Heads):
        yield
        return
    weights = heads.weights.detach()
    (folder / "heads").mkdir(exist_ok=True)
    own = {name: weight.clone() for name, weight in zip(heads.mix, weights, strict=True)}
    save_file(own, folder / "heads" / "heads.safetensors")
    mixed = nn.Linear(weights.shape[2], weights.shape[1], device="meta")
    shares = weights.new_tensor(list(heads.mix.values()))
    mixed.weight, mixed.bias = nn.Parameter(torch.tensordot(shares, weights, 1)), heads.bias
    model.set_output_embeddings(mixed)
    try:
        yield
    finally:
        model.set_output_embeddings(heads)
