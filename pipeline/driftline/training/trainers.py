"""TRL's trainers, each with a loss from `objectives` in place of its own."""

from typing import Any

import torch
from torch import Tensor
from trl import DPOTrainer, KTOTrainer, SFTTrainer

from driftline.methods.dpo import dmpo_loss, mdpo_loss
from driftline.methods.drift import drift_loss
from driftline.methods.kto import kl_baseline, mkto_loss
from driftline.methods.refuel import refuel_loss
from driftline.methods.sft import sft_loss
from driftline.training.collapse import ChosenReply, CollapseWatch, chosen_replies
from driftline.training.ranks import Ranks
from driftline.training.steps import MicroBatch, OptimiserStep, TreeSteps


class DriftTrainer(TreeSteps, SFTTrainer):  # type: ignore[misc]
    """Also AWR and RISE, whose rows are single turns."""

    def loss(self, batch: MicroBatch) -> Tensor:
        logprobs, turn = self.row_model.tokens(batch.rows)
        weights = logprobs.new_tensor([example["weight"] for example in batch.examples])
        return drift_loss(logprobs, turn, weights, batch.denominator)


class SftTrainer(TreeSteps, SFTTrainer):  # type: ignore[misc]
    def loss(self, batch: MicroBatch) -> Tensor:
        return sft_loss(*self.row_model.tokens(batch.rows), batch.denominator)


class PreferenceSteps(TreeSteps):
    """Watches the chosen replies, which `loss` adds to `chosen`, for a collapse."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.chosen: list[ChosenReply] = []
        is_silent = not Ranks.current().is_first
        self._watch = CollapseWatch(self.spec.method, self.spec.stop_on_collapse, is_silent)
        self.add_callback(self._watch)  # type: ignore[attr-defined]

    def training_step(self, *arguments: Any) -> Tensor:
        loss = super().training_step(*arguments)
        self._watch.after_step(self.state, self._take_chosen())
        return loss

    def evaluation_loop(self, *arguments: Any, **named: Any) -> Any:
        output = super().evaluation_loop(*arguments, **named)
        self._watch.after_validation(self.state, self._take_chosen())
        return output

    def _take_chosen(self) -> list[ChosenReply]:
        """Those of all ranks, since the last call."""
        own, self.chosen = self.chosen, []
        return [reply for some in self.row_model.parallel.ranks.gather(own) for reply in some]


class PairTrainer(PreferenceSteps, DPOTrainer):  # type: ignore[misc]
    """M-DPO, DMPO and REFUEL."""

    def loss(self, batch: MicroBatch) -> Tensor:
        spec, turns = self.spec, self.row_model.turns(batch.rows)
        chosen, rejected = turns[0::2], turns[1::2]
        if spec.method == "dmpo":
            result = dmpo_loss(chosen, rejected, spec.beta, spec.gamma, batch.denominator)
        elif spec.method == "refuel":
            gaps = turns.policy.new_tensor([example["margin"] for example in batch.examples])
            result = refuel_loss(chosen, rejected, gaps, spec.eta, batch.denominator)
        else:
            result = mdpo_loss(chosen, rejected, spec.beta, spec.nll_coef, batch.denominator)
        margins = result.chosen_rewards - result.rejected_rewards
        for metric, values in {
            "rewards/chosen": result.chosen_rewards,
            "rewards/rejected": result.rejected_rewards,
            "rewards/margins": margins,
            "rewards/accuracies": (margins > 0).float(),
            "logps/chosen": chosen.policy.sum(dim=1),
            "logps/chosen_reference": chosen.reference.sum(dim=1),
            "logps/rejected": rejected.policy.sum(dim=1),
        }.items():
            self.record(metric, *values.tolist())
        # REFUEL keeps ties, whose first side is no better than the second.
        wins = [spec.method != "refuel" or one["margin"] > 0 for one in batch.examples]
        self.chosen += chosen_replies(chosen, wins)
        return result.loss


class MktoTrainer(PreferenceSteps, KTOTrainer):  # type: ignore[misc]
    @torch.no_grad()
    def begin(self, step: OptimiserStep) -> None:
        model = self.row_model
        rows = [row for example in step.examples if (row := example["mismatched"])]
        log_ratios = torch.zeros(len(rows), dtype=torch.float64)
        for batch in model.in_lockstep([batch for batch, _ in model.split([[r] for r in rows])]):
            if batch:
                log_ratios[batch] = model.turns([rows[i] for i in batch]).log_ratios.sum(1).cpu()
            else:
                model.idle()
        self._baseline = kl_baseline(torch.stack(model.parallel.ranks.gather(log_ratios)).sum(0))
        self.record("kl", self._baseline)

    def loss(self, batch: MicroBatch) -> Tensor:
        spec, turns = self.spec, self.row_model.turns(batch.rows)
        labels = [example["desirable"] for example in batch.examples]
        desirable = torch.tensor(labels, device=turns.policy.device)
        loss, rewards = mkto_loss(
            turns,
            desirable,
            self._baseline,
            beta=spec.beta,
            desirable_weight=spec.desirable_weight,
            undesirable_weight=spec.undesirable_weight,
            denominator=batch.denominator,
        )
        for side, rows in (("chosen", desirable), ("rejected", ~desirable)):
            self.record(f"rewards/{side}", *rewards[rows].tolist())
            self.record(f"logps/{side}", *turns.policy[rows].sum(dim=1).tolist())
        self.record("logps/chosen_reference", *turns.reference[desirable].sum(dim=1).tolist())
        self.chosen += chosen_replies(turns, labels)
        return loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        recorded = self._metrics["train" if self.model.training else "eval"]
        chosen, rejected = (recorded.get(f"rewards/{side}") for side in ("chosen", "rejected"))
        if chosen and rejected:
            self.record(
                "rewards/margins", sum(chosen) / len(chosen) - sum(rejected) / len(rejected)
            )
        super().log(logs, start_time)
