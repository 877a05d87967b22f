"""How the trainer takes a step.

A data set item is one task's examples and a batch is one optimiser step. Each step is split into
micro-batches by a token budget and divided once by its whole denominator, so the result does not
depend on that budget, nor on how many ranks share the micro-batches.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from transformers.trainer_utils import EvalLoopOutput
from trl import SFTTrainer

from driftline.core.errors import DivergedError
from driftline.training.examples import Example, rows_of
from driftline.training.model import RowModel
from driftline.training.trunk import Trunk
from driftline.training.walk import Branch


def step_denominator(examples: Sequence[Example]) -> float:
    """Never 0, so that a step in which every weight is 0 has the loss 0, and not NaN."""
    return max(sum(example["share"] for example in examples), 1e-8)


@dataclass(frozen=True)
class MicroBatch:
    examples: list[Example]
    denominator: float
    """The denominator of the whole step."""
    trunk: Trunk


@dataclass(frozen=True)
class OptimiserStep:
    examples: list[Example]
    """The step's examples that have rows, on all ranks."""
    micro_batches: list[Branch]
    """This rank's micro-batches."""
    denominator: float

    @classmethod
    def of(cls, examples: Sequence[Example], row_model: RowModel) -> "OptimiserStep":
        trained = [example for example in examples if example["rows"]]
        heads, branches = [example.get("head") or 0 for example in trained], []
        for head in sorted(set(heads)):  # a micro-batch goes through one head
            own = [place for place, other in enumerate(heads) if other == head]
            for branch in row_model.split([trained[place]["rows"] for place in own]):
                branches.append(replace(branch, units=[own[unit] for unit in branch.units]))
        return cls(trained, branches, step_denominator(examples))

    def walk(self, row_model: RowModel) -> Iterator[tuple[MicroBatch | None, bool]]:
        """Yields each micro-batch, or None where this rank is idle, and whether it is the last."""
        branches = row_model.in_lockstep(self.micro_batches)
        for number, (branch, trunk) in enumerate(row_model.walk(branches), start=1):
            examples = [self.examples[i] for i in branch.units] if branch else []
            batch = MicroBatch(examples, self.denominator, trunk) if examples else None
            yield batch, number == len(branches)


class TreeTrainer(SFTTrainer):  # type: ignore[misc]
    """TRL's trainer, with steps that are split by tokens. A subclass defines `loss`."""

    _metrics: dict[str, dict[str, list[float]]]

    def __init__(self, row_model: RowModel, **arguments: Any) -> None:
        def collate(items: list[dict[str, Any]]) -> dict[str, OptimiserStep]:
            examples = [example for item in items for example in item["examples"]]
            return {"step": OptimiserStep.of(examples, self.row_model)}

        self.row_model = row_model
        super().__init__(**arguments, data_collator=collate)
        self.loss_is_scaled_for_ga = True  # the denominator already covers the whole step

    def loss(self, micro_batch: MicroBatch) -> Tensor:
        raise NotImplementedError

    def begin(self, step: OptimiserStep) -> None:
        """Called before a step's first micro-batch, for what its loss needs of the whole step."""

    def record(self, metric: str, *values: float) -> None:
        """TRL logs the mean of all values that a metric got since the last log."""
        if values:
            self._metrics["train" if self.model.training else "eval"][metric] += values

    def compute_loss(self, model: Any, inputs: dict[str, MicroBatch | None], **_: Any) -> Tensor:
        loss = self.loss(inputs["batch"]) if inputs["batch"] else self.row_model.idle()
        return loss.float() * self.row_model.parallel.ranks.count  # of which they take the mean

    def training_step(self, model: Any, inputs: dict[str, OptimiserStep], *_: Any) -> Tensor:
        model.train()
        step, parallel = inputs["step"], self.row_model.parallel
        loss = torch.zeros((), device=self.args.device)
        with self._pooling_records("train"):
            self.begin(step)
            with self.row_model.sharing_casts():
                for batch, is_last in step.walk(self.row_model):
                    with nullcontext() if is_last else parallel.accumulating():
                        loss += super().training_step(model, {"batch": batch})
        loss.fill_(sum(parallel.ranks.gather(loss.item())) / parallel.ranks.count)
        if not math.isfinite(loss):
            raise DivergedError(
                f"The loss became {loss.item()} in step {self.state.global_step + 1}, so no model "
                "is saved. Lower train.learning_rate, or set train.precision=float32."
            )
        loads = parallel.ranks.gather(sum(batch.tokens for batch in step.micro_batches))
        rows = rows_of(step.examples)
        self.record("computed_tokens", sum(loads))
        self.record("plain_tokens", sum(len(ids) for row in rows for ids in row["ids"]))
        if len(loads) > 1 and any(loads):
            self.record("rank_balance", fmean(loads) / max(loads))
        return loss

    @torch.no_grad()
    def evaluation_loop(
        self,
        dataloader: Iterator[dict[str, OptimiserStep]],
        *_: Any,
        metric_key_prefix: str,
        **__: Any,
    ) -> Any:
        """The loss of the whole set as one step, which a mean over batches is not."""
        self.model.eval()
        total = denominator = 0.0
        with self._pooling_records("eval"):
            for step in (inputs["step"] for inputs in dataloader):
                self.begin(step)
                batches = (batch for batch, _ in step.walk(self.row_model))
                losses = (self.loss(batch) if batch else self.row_model.idle() for batch in batches)
                total += step.denominator * sum(loss.item() for loss in losses)
                denominator += step.denominator
        total = sum(self.row_model.parallel.ranks.gather(total))
        metrics = {f"{metric_key_prefix}_loss": total / denominator}
        return EvalLoopOutput(None, None, metrics, num_samples=len(self.eval_dataset))

    def create_scheduler(self, num_training_steps: int, *others: Any, **named: Any) -> Any:
        if num_training_steps == 1:  # a warm-up starts at rate 0, so this run would learn nothing
            self.args.warmup_steps = 0
        return super().create_scheduler(num_training_steps, *others, **named)

    @contextmanager
    def _pooling_records(self, mode: str) -> Iterator[None]:
        """Shares the metrics that any rank records in this block with all ranks."""
        earlier, self._metrics[mode] = self._metrics[mode], defaultdict(list)
        yield
        for own in self.row_model.parallel.ranks.gather(self._metrics[mode]):
            for metric, values in own.items():
                earlier[metric] += values
        self._metrics[mode] = earlier

    def _save_checkpoint(self, *arguments: Any) -> None:
        parallel, state = self.row_model.parallel, self.state
        save = partial(super()._save_checkpoint, *arguments)
        parallel.save(save, self.optimizer)
        state.best_model_checkpoint = parallel.ranks.from_first(lambda: state.best_model_checkpoint)

    def _load_from_checkpoint(self, *arguments: Any) -> None:
        read = partial(super()._load_from_checkpoint, *arguments)
        self.row_model.parallel.load(read)

    def _load_best_model(self) -> None:
        self.row_model.parallel.load(super()._load_best_model)

    def _load_optimizer_and_scheduler(self, *arguments: Any) -> None:
        read = partial(super()._load_optimizer_and_scheduler, *arguments)
        self.row_model.parallel.load_optimiser(read, self.optimizer.optimizer)
