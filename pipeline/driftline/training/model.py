"""Runs and saves the model in training. The reference's values come from this too."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from driftline.core.errors import DivergedError, DriftlineError, one_line
from driftline.models.cpu import speed_up_linear_layers
from driftline.models.layout import checkpointed_layers
from driftline.models.loading import load_in_float32
from driftline.models.packing import rescales_positions
from driftline.models.saving import write_model
from driftline.training.batches import Batch, Reference, trained_only
from driftline.training.choosing import choose_forward
from driftline.training.examples import TokenRow
from driftline.training.forward import NO_TRUNK, Forward, PaddedForward, TreeForward, pad
from driftline.training.heads import with_one_head
from driftline.training.loading import load_weights, uses_bf16
from driftline.training.parallel import ParallelModel, Sharded
from driftline.training.trunk import Trunk
from driftline.training.walk import Branch

if TYPE_CHECKING:  # the GPU checks run without pydantic
    from driftline.models.policy import Policy
    from driftline.training.settings import TrainSpec

_MANAGING_ACTIVATIONS = (
    "activation_offloading",
    "activation_checkpointing_kwargs",
    "gradient_checkpointing_kwargs",
)
_FAILED_WRITE = re.compile(
    r"\(os error \d+\)|inline_container\.cc|PytorchStreamWriter|iostream error"
)
"""How safetensors, tokenizers and torch report a full disk. None of them raises OSError."""


@dataclass(frozen=True)
class RowModel:
    """A model, with the forward pass that computes its log-probabilities of rows."""

    model: Any
    """Still the module to call with LoRA, since PEFT puts the adapter's layers inside it."""
    forward: Forward
    budget: int
    bf16: bool
    parallel: ParallelModel = field(default_factory=ParallelModel)
    holds_trunks: bool = True
    """Whether micro-batches share their prefix, or each computes it."""

    @classmethod
    def load(cls, policy: "Policy", spec: "TrainSpec", temperature: float = 1.0) -> "RowModel":
        """The policy as training will start from it, for passes without gradient."""
        model = load_weights(policy, spec).requires_grad_(False)
        return cls.set_up(model, spec, temperature, ParallelModel())

    @classmethod
    def set_up(
        cls, model: Any, spec: "TrainSpec", temperature: float, parallel: ParallelModel
    ) -> "RowModel":
        budget, padded = spec.micro_batch_tokens, spec.forward == "padded"
        made = cls.of(model, uses_bf16(spec), budget, parallel, padded=padded)
        made.forward.temperature = temperature
        # Offloading and reentrant checkpointing both assume one backward pass for each forward.
        is_managed = any(spec.trl.get(name) for name in _MANAGING_ACTIVATIONS)
        return replace(made, holds_trunks=False) if is_managed else made

    @classmethod
    def of(
        cls,
        model: Any,
        bf16: bool,
        budget: int | None = None,
        parallel: ParallelModel | None = None,
        *,
        padded: bool = False,
    ) -> "RowModel":
        _turn_off_dropout(model)
        speed_up_linear_layers(model)
        parallel = parallel or ParallelModel()
        forward = PaddedForward() if padded else choose_forward(model, bf16, parallel)
        # Under FSDP all ranks must make the same passes, and their trunks would differ.
        holds_trunks = not (isinstance(parallel, Sharded) or rescales_positions(model))
        return cls(model, forward, budget or forward.default_budget, bf16, parallel, holds_trunks)

    def split(self, groups: Sequence[Sequence[TokenRow]]) -> list[Branch]:
        """This rank's micro-batches of whole groups, in the order in which to `walk` them."""
        units = [[ids for row in group for ids in row["ids"]] for group in groups]
        own = self.forward.shares(units, self.parallel.ranks.count)[self.parallel.ranks.index]
        walk = self.forward.walk if self.holds_trunks else self.forward.without_trunks
        branches = walk([units[i] for i in own], self.budget)
        return [replace(branch, units=[own[i] for i in branch.units]) for branch in branches]

    def in_lockstep(self, branches: Sequence[Branch]) -> list[Branch | None]:
        """Pads the micro-batches with None to the most on any rank. For each None, call `idle`."""
        # The last pass averages the ranks' gradients, so the trunks' gradients must come before it.
        ends_on_a_trunk = self.parallel.ranks.count > 1 and branches and branches[-1].held_trunks
        most = max(self.parallel.ranks.gather(len(branches) + bool(ends_on_a_trunk)))
        return [*branches, *[None] * (most - len(branches))]

    def walk(self, branches: Sequence[Branch | None]) -> Iterator[tuple[Branch | None, Trunk]]:
        """Yields each micro-batch with its trunk. Make its backward pass before taking the next."""
        stack = [NO_TRUNK]

        def go_back_to(held: int) -> None:
            while len(stack) > 1 + held:
                stack.pop().backward()

        for branch in branches:
            go_back_to(branch.held_trunks if branch else 0)
            for prefix in branch.new_trunks if branch else ():
                assert isinstance(self.forward, TreeForward)
                with self._autocast():
                    extend = partial(self.forward.extend, self.model, stack[-1], prefix)
                    stack.append(self.parallel.run_unsynced(extend))
            yield branch, stack[-1]
        go_back_to(0)

    def idle(self) -> Tensor:
        """A loss of 0 from a dummy pass, so that this rank joins the others' collective calls."""
        return 0 * self.tokens([TokenRow(ids=[[0, 0]], turn=[[0, 1]], reference=[])])[0].sum()

    def tokens(self, rows: Sequence[TokenRow], trunk: Trunk = NO_TRUNK) -> tuple[Tensor, Tensor]:
        """[sequence, token]: the trained tokens' log-probabilities, and every token's turn."""
        turn = pad([turn for row in rows for turn in row["turn"]], -1, self.model.device)
        sequences = [ids for row in rows for ids in row["ids"]]
        logprobs = partial(self.forward.logprobs, self.model, sequences, turn > 0, trunk)
        with self._autocast():
            return self.parallel.run(logprobs), turn

    def batches(
        self, rows: Sequence[TokenRow], reference: Reference = False
    ) -> Iterator[tuple[list[int], Batch]]:
        """This rank's rows in micro-batches, each with its rows' numbers."""
        for branch, trunk in self.walk(self.in_lockstep(self.split([[row] for row in rows]))):
            if branch is None:
                self.idle()
                continue
            own = [rows[i] for i in branch.units]
            yield (
                branch.units,
                Batch(*trained_only(*self.tokens(own, trunk), own), own, (), reference),
            )

    @contextmanager
    def sharing_casts(self) -> Iterator[None]:
        """In this block, passes with gradient use one bfloat16 copy of the weights between them."""
        with ExitStack() as stack:
            if self.bf16 and self.holds_trunks:
                # Autocast empties its cache when a thread's outermost block ends, so backward
                # passes stay on this thread. On a GPU they would get their own.
                stack.enter_context(torch.autocast(self.model.device.type, enabled=False))
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            yield

    def _autocast(self) -> torch.autocast:
        # A cached cast costs nothing only where the backward pass would keep it anyway.
        is_kept = torch.is_grad_enabled() and not checkpointed_layers(self.model)
        return torch.autocast(self.model.device.type, torch.bfloat16, self.bf16, is_kept)


@contextmanager
def explaining_shortages() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise DriftlineError(
            "Training ran out of GPU memory. Lower train.micro_batch_tokens, set "
            "train.gradient_checkpointing=true, or train an adapter with train.lora."
        ) from error
    except Exception as error:
        if isinstance(error, DriftlineError | OSError) or not _FAILED_WRITE.search(str(error)):
            raise
        raise OSError(one_line(error)) from error


@explaining_shortages()
@torch.no_grad()
def reference_logprobs(
    reference: RowModel, rows: Sequence[TokenRow], *, by_token: bool = False
) -> list[list[float]]:
    """For each row, the log-probability of each trained turn, or of each trained token."""
    values: list[list[float]] = [[] for _ in rows]
    for numbers, batch in reference.batches(rows):
        if not batch.token_logprobs.isfinite().all():
            raise DriftlineError(
                "The policy's log-probabilities are not finite. Check its weights, or set "
                "train.precision=float32."
            )
        logprobs = batch.token_logprobs if by_token else batch.turn_logprobs
        exists = batch.mask if by_token else batch.turn_tokens > 0
        for i, own, kept in zip(numbers, logprobs.cpu(), exists.cpu(), strict=True):
            values[i] = own[kept].tolist()
    return values


def require_finite(model: Any) -> None:
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise DivergedError(
            "The weights are no longer finite, so no model is saved. Lower train.learning_rate."
        )


def save_model(
    trainer: Any,
    spec: "TrainSpec",
    policy: "Policy",
    folder: Path,
    scratch: Path,
    dtype: str | None = None,
) -> None:
    """Writes a plain model that loads without Driftline, with any new adapter merged in."""
    model = trainer.model
    if spec.lora:
        # An adapter on top of another fits no base that exists on disk, so it is not kept.
        adapter = (scratch if policy.spec.adapter else folder) / "adapter"
        save_adapter(model, adapter)
        model = load_in_float32(policy, adapter)
    require_finite(model)
    with with_one_head(model, folder):
        write_model(model, policy, folder, dtype or spec.save_dtype)
    trainer.processing_class.save_pretrained(folder)


def save_adapter(model: Any, folder: Path) -> None:
    require_finite(model)
    # PEFT would add the frozen embeddings as training rounded them, and load those over the base's.
    model.save_pretrained(folder, save_embedding_layers=False)


def _turn_off_dropout(model: Any) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name, value in list(vars(module).items()):  # attention keeps its rate as a number
            if name.endswith("dropout") and isinstance(value, float):
                setattr(module, name, 0.0)
