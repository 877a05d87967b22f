"""Log-probabilities summed by turn, which is all that the multi-turn losses need of them."""

from dataclasses import dataclass

import torch
from torch import Tensor


def turn_sums(values: Tensor, turn: Tensor, owner: Tensor | None = None) -> Tensor:
    """From [sequence, token] to [trajectory, turn], in float64.

    `turn` counts the policy's turns from 1, and tokens at 0 or below add nothing. `owner` gives
    each sequence's trajectory, where one has several.
    """
    if owner is None:
        owner = torch.arange(len(values), device=values.device)
    rows, columns = (turn > 0).nonzero(as_tuple=True)
    sums = values.new_zeros(int(owner.max()) + 1, int(turn.max()), dtype=torch.float64)
    places = (owner[rows], turn[rows, columns] - 1)
    return sums.index_put(places, values[rows, columns].double(), accumulate=True)


@dataclass(frozen=True)
class Turns:
    """Each is [trajectory, turn], and 0 past a trajectory's last turn."""

    policy: Tensor
    reference: Tensor
    tokens: Tensor

    @property
    def log_ratios(self) -> Tensor:
        return self.policy - self.reference.detach()

    def __getitem__(self, rows: slice) -> "Turns":
        return Turns(self.policy[rows], self.reference[rows], self.tokens[rows])
