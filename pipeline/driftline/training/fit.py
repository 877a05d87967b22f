"""One training run: load the policy, train it or resume, and save a plain model."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback
from trl.trainer.utils import disable_dropout_in_model

from driftline import progress
from driftline.errors import DriftlineError
from driftline.models.chat import Chat
from driftline.models.loading import load_model, with_adapters
from driftline.models.policy import Policy
from driftline.store.artifacts import Draft
from driftline.training.arguments import trl_arguments, uses_bf16
from driftline.training.checkpoints import Checkpoints, last_whole_checkpoint
from driftline.training.forward import PaddedForward, choose_forward
from driftline.training.log import ProgressBar, log_rows
from driftline.training.lora import lora_config
from driftline.training.settings import TrainSpec
from driftline.training.trainer import DriftTrainer, StepCollator


@dataclass(frozen=True)
class Fit:
    policy: Policy
    spec: TrainSpec
    seed: int
    tasks_per_step: int
    longest_row: int

    def run(self, train: Any, validation: Any, draft: Draft) -> None:
        """Writes the model and its `training_log` into the draft."""
        checkpoint = last_whole_checkpoint(draft.scratch)
        if checkpoint:
            progress.say(f"train: resuming from {checkpoint.name}")
        try:
            trainer = self.trainer(train, validation, draft.scratch)
            trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        except torch.OutOfMemoryError as error:
            raise DriftlineError(
                "Training ran out of GPU memory. Lower train.micro_batch_tokens, set "
                "train.gradient_checkpointing=true, or train an adapter with train.lora."
            ) from error
        self._save(trainer, draft)
        if (events := draft.scratch / "runs").is_dir():  # where TensorBoard logs
            shutil.copytree(events, draft.path / "runs", dirs_exist_ok=True)
        draft.write_shard(0, {"training_log": log_rows(trainer.state)})
        state = trainer.state
        draft.counts["steps"] = state.global_step
        draft.details |= {
            "forward": trainer.data_collator.forward.name,
            "bf16": trainer.args.bf16,
            "kept_step": state.best_global_step if self.spec.keep_best else state.global_step,
        }

    def trainer(self, train: Any, validation: Any, folder: Path) -> DriftTrainer:
        spec = self.spec
        # Weights that are updated stay float32: small steps vanish in bfloat16.
        model = load_model(self.policy, "bfloat16" if spec.lora and uses_bf16(spec) else "float32")
        _turn_off_dropout(model)
        forward = PaddedForward() if spec.forward == "padded" else choose_forward(model)
        budget = spec.micro_batch_tokens or forward.default_budget
        recompute = spec.gradient_checkpointing
        if recompute is None:
            recompute = _activations_are_large(model, max(budget, self.longest_row))
        trainer = DriftTrainer(
            model=model,
            args=trl_arguments(
                spec,
                folder=folder,
                seed=self.seed,
                tasks_per_step=self.tasks_per_step,
                validating=len(validation) > 0,
                recompute=recompute,
            ),
            data_collator=StepCollator(forward, budget, spec.self_normalised),
            train_dataset=train,
            eval_dataset=validation if len(validation) else None,
            processing_class=Chat.load(self.policy).tokenizer,
            peft_config=lora_config(spec),
            callbacks=[Checkpoints(spec.checkpoint_minutes), ProgressBar()],
        )
        trainer.remove_callback(PrinterCallback)
        return trainer

    def _save(self, trainer: DriftTrainer, draft: Draft) -> None:
        model = trainer.model
        if not all(parameter.isfinite().all() for parameter in model.parameters()):
            raise DriftlineError(
                "The weights are no longer finite, so no model is saved. Lower train.learning_rate."
            )
        if self.spec.lora:
            # An adapter on top of another fits no base that exists on disk, so it is not kept.
            adapter = (draft.scratch if self.policy.spec.adapter else draft.path) / "adapter"
            model.save_pretrained(adapter)
            model = with_adapters(self.policy, adapter)
        model.config.use_cache = True  # Trainer turns it off
        model.save_pretrained(draft.path)
        trainer.processing_class.save_pretrained(draft.path)


def _turn_off_dropout(model: Any) -> None:
    disable_dropout_in_model(model)
    for module in model.modules():  # attention keeps its rate as a plain number
        for name, value in list(vars(module).items()):
            if name.endswith("dropout") and isinstance(value, float):
                setattr(module, name, 0.0)


def _activations_are_large(model: Any, tokens: int) -> bool:
    """Whether recomputing activations, for a third more arithmetic, is worth the memory saved."""
    config = model.config.get_text_config()
    # A layer keeps roughly 32 numbers for each hidden unit of each token.
    size: int = 32 * 4 * tokens * config.hidden_size * config.num_hidden_layers
    return size > 8 * 2**30
