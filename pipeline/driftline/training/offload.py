"""Moves tensors' contents to main memory and back, while an engine uses their GPU."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage


class Offload:
    """Empties storages in place, as FSDP does. The tensors must not be read until `restore`.

    Moving a parameter with `to` would replace its gradient accumulator, and lose DDP's hooks.
    """

    def __init__(self) -> None:
        self._copies: list[tuple[UntypedStorage, Tensor]] = []

    def move_out(self, tensors: Iterable[Tensor]) -> None:
        for storage in movable_storages(tensors):
            copy = torch.empty(storage.nbytes(), dtype=torch.uint8, device="cpu")
            copy.untyped_storage().copy_(storage)
            self._copies.append((storage, copy))
            storage.resize_(0)
        torch.cuda.empty_cache()  # or no other process could use what has been freed

    def restore(self) -> None:
        while self._copies:
            storage, copy = self._copies.pop()
            storage.resize_(len(copy))
            storage.copy_(copy.untyped_storage())


def movable_storages(tensors: Iterable[Tensor]) -> list[UntypedStorage]:
    """Each storage once, however many tensors share it. Not those that torch does not own."""
    storages = (tensor.untyped_storage() for tensor in tensors)
    return list({one.data_ptr(): one for one in storages if one.resizable()}.values())
