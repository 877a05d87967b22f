"""Loads, runs and saves the model in training. The reference's values come from this too."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from driftline.core import progress
from driftline.core.errors import DivergedError, DriftlineError, one_line
from driftline.models.cpu import speed_up_linear_layers
from driftline.models.loading import has_bf16_gpu, load_in_float32, load_model
from driftline.models.multimodal import tower_parameters
from driftline.models.saving import write_model
from driftline.training.batches import Batch, Reference, trained_only
from driftline.training.examples import TokenRow
from driftline.training.forward import Forward, PaddedForward, choose_forward, pad
from driftline.training.parallel import ParallelModel

if TYPE_CHECKING:  # the GPU checks run without pydantic
    from driftline.models.policy import Policy
    from driftline.training.settings import TrainSpec

T = TypeVar("T")

_FAILED_WRITE = re.compile(
    r"\(os error \d+\)|inline_container\.cc|PytorchStreamWriter|iostream error"
)
"""How safetensors, tokenizers and torch report a full disk. None of them raises OSError."""
_ROUTER_LOSS = re.compile(r"aux_loss|moe_loss")


def uses_bf16(spec: "TrainSpec") -> bool:
    # Rounding to bfloat16 hides a short run's updates from its own forward pass, and blurs every
    # log-ratio. Only a GPU gains enough speed to make up for that.
    return has_bf16_gpu() if spec.precision == "auto" else spec.precision == "bfloat16"


@dataclass(frozen=True)
class RowModel:
    """A model, with the forward pass that computes its log-probabilities of rows."""

    model: Any
    """Still the module to call with LoRA, since PEFT puts the adapter's layers inside it."""
    forward: Forward
    budget: int
    bf16: bool
    parallel: ParallelModel = field(default_factory=ParallelModel)

    @classmethod
    def load(cls, policy: "Policy", spec: "TrainSpec", temperature: float = 1.0) -> "RowModel":
        bf16 = uses_bf16(spec)
        # Weights that are updated stay float32: small steps vanish in bfloat16.
        dtype = "bfloat16" if spec.lora and bf16 else "float32"
        model = load_model(policy, dtype, for_training=True)
        for parameter in tower_parameters(model):
            parameter.requires_grad_(False)
        if _has_router_loss(model):
            progress.say(
                "The router's auxiliary loss, which balances the experts' load, is left out: it "
                "would depend on how a step is packed and split."
            )
        loaded = cls.of(model, bf16, spec.micro_batch_tokens, padded=spec.forward == "padded")
        loaded.forward.temperature = temperature
        return loaded

    @classmethod
    def of(
        cls, model: Any, bf16: bool, budget: int | None = None, *, padded: bool = False
    ) -> "RowModel":
        _turn_off_dropout(model)
        speed_up_linear_layers(model)
        forward = PaddedForward() if padded else choose_forward(model)
        return cls(model, forward, budget or forward.default_budget, bf16)

    def split(self, groups: Sequence[Sequence[TokenRow]]) -> Iterator[tuple[list[int], int]]:
        """This rank's micro-batches of whole groups, as (group numbers, tokens computed)."""
        units = [[ids for row in group for ids in row["ids"]] for group in groups]
        own = self.forward.shares(units, self.parallel.ranks.count)[self.parallel.ranks.index]
        for batch, tokens in self.forward.split([units[i] for i in own], self.budget):
            yield [own[i] for i in batch], tokens

    def in_lockstep(self, batches: Sequence[T]) -> list[T | None]:
        """Pads the batches with None to the most on any rank. For each None, call `idle`."""
        most = max(self.parallel.ranks.gather(len(batches)))
        return [*batches, *[None] * (most - len(batches))]

    def idle(self) -> Tensor:
        """A loss of 0 from a dummy pass, so that this rank joins the others' collective calls."""
        return 0 * self.tokens([TokenRow(ids=[[0, 0]], turn=[[0, 1]], reference=[])])[0].sum()

    def tokens(self, rows: Sequence[TokenRow]) -> tuple[Tensor, Tensor]:
        """[sequence, token]: the trained tokens' log-probabilities, and every token's turn."""
        device = self.model.device
        turn = pad([turn for row in rows for turn in row["turn"]], -1, device)
        sequences = [ids for row in rows for ids in row["ids"]]
        logprobs = partial(self.forward.logprobs, self.model, sequences, turn > 0)
        with torch.autocast(device.type, torch.bfloat16, enabled=self.bf16):
            return self.parallel.run(logprobs), turn

    def batch(self, rows: Sequence[TokenRow], reference: Reference = False) -> Batch:
        return Batch(*trained_only(*self.tokens(rows), rows), rows, (), reference)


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
    for numbers, _ in reference.split([[row] for row in rows]):
        batch = reference.batch([rows[i] for i in numbers])
        if not batch.token_logprobs.isfinite().all():
            raise DriftlineError(
                "The policy's log-probabilities are not finite. Check its weights, or set "
                "train.precision=float32."
            )
        logprobs = batch.token_logprobs if by_token else batch.turn_logprobs
        exists = batch.mask if by_token else batch.turn_tokens > 0
        for i, own, kept in zip(numbers, logprobs, exists, strict=True):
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
    write_model(model, policy, folder, dtype or spec.save_dtype)
    trainer.processing_class.save_pretrained(folder)


def save_adapter(model: Any, folder: Path) -> None:
    require_finite(model)
    # PEFT would add the frozen embeddings as training rounded them, and load those over the base's.
    model.save_pretrained(folder, save_embedding_layers=False)


def _has_router_loss(model: Any) -> bool:
    settings = model.config.get_text_config().to_dict()
    is_set = any(value for name, value in settings.items() if _ROUTER_LOSS.search(name))
    # A family's dense members share its config.
    return is_set and any("expert" in type(part).__name__.lower() for part in model.modules())


def _turn_off_dropout(model: Any) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name, value in list(vars(module).items()):  # attention keeps its rate as a number
            if name.endswith("dropout") and isinstance(value, float):
                setattr(module, name, 0.0)
