"""How every trainer takes a step.

A data set item is one task's examples and a batch is one optimiser step. Each step is split into
micro-batches by a token budget and divided once by its whole denominator, so the result does not
depend on that budget.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.trainer_utils import EvalLoopOutput

from driftline.errors import DivergedError
from driftline.training.examples import Example, Row
from driftline.training.model import RowModel
from driftline.training.settings import TrainSpec


@dataclass(frozen=True)
class MicroBatch:
    examples: list[Example]
    denominator: float
    """That of the whole step."""
    tokens: int

    @property
    def rows(self) -> list[Row]:
        return [row for example in self.examples for row in example["rows"]]


@dataclass(frozen=True)
class Step:
    micro_batches: list[MicroBatch]
    denominator: float

    @classmethod
    def of(cls, examples: Sequence[Example], row_model: RowModel) -> "Step":
        denominator = max(sum(example["share"] for example in examples), 1e-8)
        trained = [example for example in examples if example["rows"]]
        batches = row_model.split([example["rows"] for example in trained])
        return cls(
            [MicroBatch([trained[i] for i in batch], denominator, size) for batch, size in batches],
            denominator,
        )


class TreeSteps:
    """Goes before a TRL trainer among a class's bases. That class defines `loss`."""

    args: Any
    state: Any
    model: Any
    eval_dataset: Any
    _metrics: dict[str, dict[str, list[float]]]

    def __init__(self, spec: TrainSpec, row_model: RowModel, **arguments: Any) -> None:
        def collate(items: list[dict[str, Any]]) -> dict[str, Step]:
            return {"step": Step.of([e for item in items for e in item["examples"]], row_model)}

        self.spec, self.row_model = spec, row_model
        super().__init__(**arguments, data_collator=collate)  # type: ignore[call-arg]
        self.loss_is_scaled_for_ga = True  # the denominator already covers the whole step

    def loss(self, batch: MicroBatch) -> Tensor:
        raise NotImplementedError

    def begin(self, step: Step) -> None:
        """Called before a step's first micro-batch, for what its loss needs of the whole step."""

    def record(self, metric: str, *values: float) -> None:
        """TRL logs the mean of all values that a metric got since the last log."""
        if values:
            self._metrics["train" if self.model.training else "eval"][metric] += values

    def compute_loss(self, model: Any, inputs: dict[str, MicroBatch], **_: Any) -> Tensor:
        return self.loss(inputs["batch"]).float()

    def training_step(self, model: Any, inputs: dict[str, Step], *_: Any) -> Tensor:
        model.train()
        step, loss = inputs["step"], torch.zeros((), device=self.args.device)
        self.begin(step)
        for batch in step.micro_batches:
            loss += super().training_step(model, {"batch": batch})  # type: ignore[misc]
        if not math.isfinite(loss):
            raise DivergedError(
                f"The loss became {loss.item()} in step {self.state.global_step + 1}, so no model "
                "is saved. Lower train.learning_rate, or set train.precision=float32."
            )
        rows = [row for batch in step.micro_batches for row in batch.rows]
        self.record("computed_tokens", sum(batch.tokens for batch in step.micro_batches))
        self.record("plain_tokens", sum(len(ids) for row in rows for ids in row["ids"]))
        return loss

    @torch.no_grad()
    def evaluation_loop(
        self, dataloader: Iterator[dict[str, Step]], *_: Any, metric_key_prefix: str, **__: Any
    ) -> Any:
        """The loss of the whole set as one step, which a mean over batches is not."""
        self.model.eval()
        total = denominator = 0.0
        for step in (inputs["step"] for inputs in dataloader):
            self.begin(step)
            total += step.denominator * sum(self.loss(batch).item() for batch in step.micro_batches)
            denominator += step.denominator
        metrics = {f"{metric_key_prefix}_loss": total / denominator}
        return EvalLoopOutput(None, None, metrics, num_samples=len(self.eval_dataset))

    def create_scheduler(self, num_training_steps: int, *others: Any, **named: Any) -> Any:
        if num_training_steps == 1:  # a warm-up starts at rate 0, so this run would learn nothing
            self.args.warmup_steps = 0
        return super().create_scheduler(num_training_steps, *others, **named)  # type: ignore[misc]

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset  # TRL would tokenise it again, and cut it

    def _precompute_ref_logps(self, dataset: Any, *_: Any) -> Any:
        return dataset  # its rows already hold them
