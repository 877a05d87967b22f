"""The trainer: TRL's loop, with an `Objective` in place of its own loss."""

from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from driftline.training.batches import Batch, PairBatch, batch_of
from driftline.training.collapse import ChosenReply, CollapseWatch
from driftline.training.examples import rows_of
from driftline.training.objective import Objective
from driftline.training.ranks import Ranks
from driftline.training.steps import MicroBatch, OptimiserStep, TreeTrainer


class ObjectiveTrainer(TreeTrainer):
    """Computes the objective. Where examples are chosen or rejected, it logs both sides."""

    def __init__(
        self, objective: Objective, *arguments: Any, stop_on_collapse: bool = False, **named: Any
    ) -> None:
        super().__init__(*arguments, **named)
        self.objective = objective
        self._chosen: list[ChosenReply] = []
        is_silent = not Ranks.current().is_first
        self._watch = CollapseWatch(objective.collapse_remedy, stop_on_collapse, is_silent)
        self.add_callback(self._watch)

    @torch.no_grad()
    def begin(self, step: OptimiserStep) -> None:
        if not self.objective.has_step_baseline:
            return
        model, reference = self.row_model, self.objective.needs_reference
        rows = [row for example in step.examples if (row := example["mismatched"])]
        log_ratios = torch.zeros(len(rows), dtype=torch.float64)
        for numbers, batch in model.batches(rows, reference):
            log_ratios[numbers] = batch.log_ratio.cpu()
        of_all_ranks = torch.stack(model.parallel.ranks.gather(log_ratios)).sum(0)
        baseline = float(self.objective.step_baseline(of_all_ranks))
        for example in step.examples:
            example["baseline"] = baseline
        self.record("kl", baseline)

    def loss(self, micro_batch: MicroBatch) -> Tensor:
        examples, reference = micro_batch.examples, self.objective.needs_reference
        if (head := examples[0].get("head")) is not None:
            self.row_model.model.get_output_embeddings().active = head
        tokens = self.row_model.tokens(rows_of(examples), micro_batch.trunk)
        batch = batch_of(*tokens, examples, reference)
        losses = self.objective.loss(batch)
        scales = losses.new_tensor([example.get("scale") or 1.0 for example in examples])
        loss = (scales * losses).sum() / micro_batch.denominator
        if examples[0].get("desirable") is not None:
            self._observe(batch)
        return loss

    def training_step(self, *arguments: Any) -> Tensor:
        loss = super().training_step(*arguments)
        if self.objective.needs_reference:
            self._watch.after_step(self.state, self._take_chosen())
        return loss

    def evaluation_loop(self, *arguments: Any, **named: Any) -> Any:
        output = super().evaluation_loop(*arguments, **named)
        self._watch.after_validation(self.state, self._take_chosen())
        return output

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        recorded = self._metrics["train" if self.model.training else "eval"]
        chosen, rejected = (recorded.get(f"rewards/{side}") for side in ("chosen", "rejected"))
        if chosen and rejected:
            self.record("rewards/margins", fmean(chosen) - fmean(rejected))
        super().log(logs, start_time)

    def _observe(self, batch: Batch | PairBatch) -> None:
        """Records both sides' metrics, and keeps the chosen replies for the collapse watch."""
        reward = self.objective.implicit_reward
        if isinstance(batch, PairBatch):
            chosen, rejected = batch.chosen, batch.rejected
            is_chosen = is_rejected = torch.ones_like(chosen.desirable)
            self.record("rewards/accuracies", *(reward(chosen) > reward(rejected)).float().tolist())
        else:
            chosen = rejected = batch
            is_chosen, is_rejected = batch.desirable, ~batch.desirable
        sides = {"chosen": (chosen, is_chosen), "rejected": (rejected, is_rejected)}
        for side, (rows, which) in sides.items():
            self.record(f"rewards/{side}", *reward(rows)[which].tolist())
            self.record(f"logps/{side}", *rows.logprob[which].tolist())
        if self.objective.needs_reference:
            reference = chosen.logprob - chosen.log_ratio
            self.record("logps/chosen_reference", *reference[is_chosen].tolist())
            replies = torch.stack([chosen.logprob, reference, chosen.tokens], dim=1)
            self._chosen += map(ChosenReply._make, replies[chosen.desirable].tolist())

    def _take_chosen(self) -> list[ChosenReply]:
        """Those of all ranks, since the last call."""
        own, self._chosen = self._chosen, []
        return [reply for some in self.row_model.parallel.ranks.gather(own) for reply in some]
