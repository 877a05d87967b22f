"""Trains one model on several ranks, each with a full copy (DDP) or a shard (FSDP).

Either way gradients are averaged over the ranks, and checkpoints have the single-device form.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.func import functional_call
from torch.nn.parallel import DistributedDataParallel
from torch.utils.serialization import config as serialization

from driftline.models.loading import best_device
from driftline.training.ranks import Ranks

T = TypeVar("T")
Action = Callable[[], object]
_ON_FIRST_RANK = StateDictOptions(full_state_dict=True, cpu_offload=True)


class _Root(nn.Module):
    """Gives DDP and FSDP a `forward` to hook, since a prefix tree calls only the model's parts."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], T]) -> T:
        return compute()


class ParallelModel:
    """A model on one device. With a subclass, all ranks must make the same calls in order."""

    ranks = Ranks()
    _root: Callable[..., Any] = _Root(nn.Module())

    def run(self, compute: Callable[[], T]) -> T:
        result: T = self._root(compute)
        return result

    def run_unsynced(self, compute: Callable[[], T]) -> T:
        """Runs a pass after which the ranks need not average their gradients."""
        return compute()

    def accumulating(self) -> AbstractContextManager[None]:
        """Defers syncing gradients. Wrap every micro-batch of a step in it but the last."""
        return nullcontext()

    def save(self, write: Action, optimiser: Any = None) -> None:
        """Calls `write` on the first rank, which sees the unsharded state during the call."""
        if self.ranks.is_first:
            write()

    def load(self, read: Action) -> None:
        """Calls `read`, which loads unsharded weights into the model."""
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
    """FSDP without mixed precision, so that rounding matches the reference stage's.

    Only the first rank's model needs weights. They are sent out a layer at a time, and sharded at
    once, so that no device ever holds them all.
    """

    def __init__(self, model: Any, ranks: Ranks) -> None:
        self.ranks, self._model = ranks, model
        self._root = root = _Root(model)
        mesh = init_device_mesh(best_device(), (ranks.count,))
        blocks = getattr(model, "_no_split_modules", None) or ()
        layers = [layer for layer in model.modules() if type(layer).__name__ in blocks]
        for module in (*reversed(layers), root):
            for tensor in chain(module.parameters(), module.buffers()):
                if not isinstance(tensor, DTensor):
                    _broadcast(tensor)
            fully_shard(module, mesh=mesh, reshard_after_forward=True)

    def run_unsynced(self, compute: Callable[[], T]) -> T:
        return self.run(compute)  # the weights must still be gathered

    def save(self, write: Action, optimiser: Any = None) -> None:
        root = _Root(self._model)  # without FSDP's hooks, which would wait for the other ranks
        inner = optimiser and optimiser.optimizer  # Accelerate's wrapper takes no hooks
        weights: dict[str, Any] = get_model_state_dict(root, options=_ON_FIRST_RANK)
        state: Any = inner and get_optimizer_state_dict(root, inner, options=_ON_FIRST_RANK)
        if not self.ranks.is_first:
            return

        def use_gathered(_: Any, own: dict[str, Any]) -> None:
            """The gathered state is keyed by parameter name, and a single device's by number."""
            names = [name for group in state["param_groups"] for name in group["params"]]
            own["state"] = {number: state["state"][names[number]] for number in own["state"]}

        # Tied weights are listed once here, and functional_call ties them again.
        parameters = {name: weights[name] for name, _ in root.named_parameters()}
        with inner.register_state_dict_post_hook(use_gathered) if inner else nullcontext():
            functional_call(root, parameters, (write,))

    # Trainer reads the files and calls load_state_dict itself, so set_model_state_dict and
    # set_optimizer_state_dict have no place to go. Hooks shard what it has read instead.
    def load(self, read: Action) -> None:
        parts = self._model.state_dict()

        def shard(_: Any, stored: dict[str, Tensor], *__: Any) -> None:
            for name, whole in stored.items():
                if isinstance(part := parts.get(name), DTensor):
                    stored[name] = _shard_like(part, whole)

        with self._model.register_load_state_dict_pre_hook(shard):
            read()

    def load_optimiser(self, read: Action, optimiser: Any) -> None:
        def shard(_: Any, stored: dict[str, Any]) -> None:
            weights = [weight for group in optimiser.param_groups for weight in group["params"]]
            for number, state in stored["state"].items():
                for name, whole in state.items():
                    if isinstance(whole, Tensor):
                        is_sharded = whole.shape == weights[number].shape
                        own = _shard_like(weights[number], whole) if is_sharded else whole
                        state[name] = own.clone()  # the file will be deleted

        # Mapped, the file is in main memory once, and not once for each rank.
        mapping = serialization.patch("load.mmap", True)  # type: ignore[attr-defined]
        with optimiser.register_load_state_dict_pre_hook(shard), mapping:
            read()


def _broadcast(tensor: Tensor) -> None:
    """Gives the tensor the first rank's values, on this rank's device. Tied weights stay tied."""
    values = torch.empty(tensor.shape, dtype=tensor.dtype, device=best_device())
    if not tensor.is_meta:
        values.copy_(tensor.detach())
    if isinstance(tensor, nn.Parameter):
        values = nn.Parameter(values, tensor.requires_grad)
    torch.utils.swap_tensors(tensor, values)
    dist.broadcast(tensor.detach(), src=0)


def _shard_like(part: DTensor, whole: Tensor) -> DTensor:
    """This rank's part of a tensor that every rank has read."""
    return distribute_tensor(whole, part.device_mesh, part.placements, src_data_rank=None)


def parallelise(model: nn.Module, strategy: str, ranks: Ranks) -> ParallelModel:
    if ranks.count == 1:
        return ParallelModel()
    return Sharded(model, ranks) if strategy == "fsdp" else Replicated(model, ranks)
