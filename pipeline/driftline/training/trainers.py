"""TRL's SFTTrainer with DRIFT's loss.

A data set item is one task's rows and a batch is one optimiser step. The trainer splits each step
into micro-batches by a token budget, so the result does not depend on that budget.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.trainer_utils import EvalLoopOutput
from trl import SFTTrainer

from driftline.errors import DriftlineError
from driftline.objectives.drift import drift_loss, last_turn, step_denominator
from driftline.training.forward import Forward, pad


@dataclass(frozen=True)
class Rows:
    """A micro-batch, with the denominator of the step that it belongs to."""

    ids: list[list[int]]
    turn: list[list[int]]
    weights: list[float]
    denominator: float
    tokens: int


@dataclass(frozen=True)
class StepCollator:
    forward: Forward
    budget: int
    self_normalised: bool

    def __call__(self, items: list[dict[str, Any]]) -> dict[str, Any]:
        ids, turn, weights, all_weights = (
            [value for item in items for value in item[column]]
            for column in ("ids", "turn", "weights", "all_weights")
        )
        denominator = step_denominator(all_weights, self.self_normalised)
        micro_batches = [
            Rows(
                [ids[row] for row in rows],
                [turn[row] for row in rows],
                [weights[row] for row in rows],
                denominator,
                tokens,
            )
            for rows, tokens in self.forward.split(ids, self.budget)
        ]
        return {"micro_batches": micro_batches, "denominator": denominator}


class DriftTrainer(SFTTrainer):  # type: ignore[misc]
    def __init__(self, *, data_collator: StepCollator, **arguments: Any) -> None:
        super().__init__(data_collator=data_collator, **arguments)
        self._forward = data_collator.forward
        self.loss_is_scaled_for_ga = True  # the denominator already covers the whole step

    def compute_loss(self, model: Any, inputs: dict[str, Rows], **_: Any) -> Tensor:
        rows, device = inputs["rows"], self.args.device
        turn = pad(rows.turn, -1, device)
        plain_model = model.get_base_model() if hasattr(model, "get_base_model") else model
        with self.accelerator.autocast():
            logprobs = self._forward.logprobs(plain_model, rows.ids, last_turn(turn))
        return drift_loss(
            logprobs, turn, torch.tensor(rows.weights, device=device), rows.denominator
        )

    def training_step(self, model: Any, inputs: dict[str, Any], *_: Any) -> Tensor:
        model.train()
        loss = torch.zeros((), device=self.args.device)
        for rows in inputs["micro_batches"]:
            loss += super().training_step(model, {"rows": rows})
        if not math.isfinite(loss):
            raise DriftlineError(
                f"The loss became {loss.item()} in step {self.state.global_step + 1}, so no model "
                "is saved. Lower train.learning_rate, or set train.precision=float32."
            )
        metrics = self._metrics["train"]
        metrics["computed_tokens"].append(sum(rows.tokens for rows in inputs["micro_batches"]))
        metrics["plain_tokens"].append(sum(sum(map(len, r.ids)) for r in inputs["micro_batches"]))
        return loss

    @torch.no_grad()
    def evaluation_loop(
        self, dataloader: Iterator[dict[str, Any]], *_: Any, metric_key_prefix: str, **__: Any
    ) -> Any:
        """The loss of the whole set as one step, which a mean over batches is not."""
        self.model.eval()
        total = denominator = 0.0
        for batch in dataloader:
            denominator += batch["denominator"]
            for rows in batch["micro_batches"]:
                total += self.compute_loss(self.model, {"rows": rows}).item() * rows.denominator
        metrics = {f"{metric_key_prefix}_loss": total / denominator}
        return EvalLoopOutput(None, None, metrics, num_samples=len(self.eval_dataset))
