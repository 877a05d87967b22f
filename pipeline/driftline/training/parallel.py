"""How the ranks hold one model: each all of it (DDP), or each a part (FSDP).

Either way the gradient is their mean, and a checkpoint has the form of one from a single device.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from driftline.training.ranks import Ranks

Action = Callable[[], object]


class _Root(nn.Module):
    """Both wrappers hook a module's `forward`, and a prefix tree calls only the model's parts."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute()


class ParallelModel:
    """A model on one device. Every rank must call the methods of the others in the same order."""

    ranks = Ranks()
    _root: Callable[[Callable[[], Tensor]], Tensor] = _Root(nn.Module())

    def run(self, compute: Callable[[], Tensor]) -> Tensor:
        return self._root(compute)

    def accumulating(self) -> AbstractContextManager[None]:
        """Around each micro-batch of a step but its last."""
        return nullcontext()

    def save(self, write: Action, optimiser: Any = None) -> None:
        """Calls `write` on the first rank, which meanwhile holds the whole state."""
        if self.ranks.is_first:
            write()

    def load(self, read: Action) -> None:
        """`read` puts whole weights into the model."""
        read()

    def load_optimiser(self, read: Action, optimiser: Any) -> None:
        read()


class Replicated(ParallelModel):
    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self.ranks = ranks
        self._root = self._ddp = DistributedDataParallel(
            _Root(model),
            broadcast_buffers=False,
            find_unused_parameters=True,  # such as an expert that none of a rank's tokens chose
            gradient_as_bucket_view=True,
        )

    def accumulating(self) -> AbstractContextManager[None]:
        return self._ddp.no_sync()


class Sharded(ParallelModel):
    """Weights travel in their own precision, so that rounding matches the reference stage's."""

    def __init__(self, model: Any, ranks: Ranks) -> None:
        self.ranks, self._model = ranks, model
        self._root = root = _Root(model)
        mesh = init_device_mesh(model.device.type, (ranks.count,))
        blocks = getattr(model, "_no_split_modules", None) or ()
        layers = [layer for layer in model.modules() if type(layer).__name__ in blocks]
        for module in (*reversed(layers), root):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)

    def save(self, write: Action, optimiser: Any = None) -> None:
        states = optimiser.state.values() if optimiser else ()
        parameters = (module._parameters for module in self._model.modules())
        with self._gathered([*parameters, *states]):
            super().save(write)

    def load(self, read: Action) -> None:
        parts = self._model.state_dict()

        def cut(_: Any, stored: dict[str, Tensor], *__: Any) -> None:
            for name, whole in stored.items():
                if isinstance(part := parts.get(name), DTensor):
                    stored[name] = _cut_like(part, whole)

        with self._model.register_load_state_dict_pre_hook(cut):
            read()

    def load_optimiser(self, read: Action, optimiser: Any) -> None:
        def cut(_: Any, stored: dict[str, Any]) -> None:
            weights = [weight for group in optimiser.param_groups for weight in group["params"]]
            for number, state in stored["state"].items():
                for name, whole in state.items():
                    if isinstance(whole, Tensor) and whole.shape == weights[number].shape:
                        state[name] = _cut_like(weights[number], whole)

        with optimiser.register_load_state_dict_pre_hook(cut):
            read()

    @contextmanager
    def _gathered(self, tables: list[dict[str, Any]]) -> Iterator[None]:
        """Puts whole tensors, in the first rank's main memory, in the place of their parts."""
        places = [
            (t, n, part) for t in tables for n, part in t.items() if isinstance(part, DTensor)
        ]
        wholes: dict[DTensor, Tensor] = {}
        for table, name, part in places:
            if part not in wholes:  # tied weights stay tied
                whole = part.detach().full_tensor()  # type: ignore[attr-defined]
                kept = whole.cpu() if self.ranks.is_first else torch.empty(0)
                is_weight = isinstance(part, nn.Parameter)
                wholes[part] = nn.Parameter(kept, part.requires_grad) if is_weight else kept
            table[name] = wholes[part]
        try:
            yield
        finally:
            for table, name, part in places:
                table[name] = part


def _cut_like(part: DTensor, whole: Tensor) -> DTensor:
    """This rank's part of a tensor that every rank has read."""
    return distribute_tensor(whole, part.device_mesh, part.placements, src_data_rank=None)


def parallelise(model: nn.Module, strategy: str, ranks: Ranks) -> ParallelModel:
    if ranks.count == 1:
        return ParallelModel()
    return Sharded(model, ranks) if strategy == "fsdp" else Replicated(model, ranks)
