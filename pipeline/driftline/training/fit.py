"""One training run: load the policy, train it or resume, and save a plain model."""

import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import torch
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback
from trl.trainer.utils import disable_dropout_in_model

from driftline import progress
from driftline.errors import BadInputError, DriftlineError, one_line
from driftline.models.chat import Chat
from driftline.models.loading import load_model, with_adapters
from driftline.models.policy import Policy
from driftline.store.artifacts import Draft
from driftline.training.arguments import trl_arguments, uses_bf16
from driftline.training.checkpoints import Checkpoints, last_whole_checkpoint
from driftline.training.forward import PaddedForward, choose_forward
from driftline.training.settings import TrainSpec
from driftline.training.trainer import DriftTrainer, StepCollator

_TOKENS, _REALS = pa.list_(pa.list_(pa.int32())), pa.list_(pa.float64())
_ITEM = pa.schema({"ids": _TOKENS, "turn": _TOKENS, "weights": _REALS, "all_weights": _REALS})


def as_dataset(items: Iterable[dict[str, Any]], file: Path) -> Any:
    """Streams items to an Arrow file and maps it, so memory does not grow with the data."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with pa.ipc.new_stream(str(file), _ITEM) as writer:
        for item in items:
            writer.write_batch(pa.RecordBatch.from_pylist([item], schema=_ITEM))
    return datasets.Dataset.from_file(str(file))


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
        log = [
            {"step": entry["step"], "metric": metric, "value": value}
            for entry in trainer.state.log_history
            for metric, value in entry.items()
            if metric != "step" and not metric.endswith(("runtime", "per_second", "flos"))
        ]
        draft.write_shard(0, {"training_log": log})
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
            peft_config=_lora_config(spec),
            callbacks=[Checkpoints(spec.checkpoint_minutes), _Progress()],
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


def check_lora(policy: Policy, spec: TrainSpec) -> None:
    """Tries the adapter's settings on a model without weights."""
    from peft import get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM

    config = policy.load(AutoConfig)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            config, trust_remote_code=policy.spec.trust_remote_code
        )
        try:
            adapted = get_peft_model(model, _lora_config(spec))
        except ValueError as error:
            raise BadInputError(f"train.lora.target_modules: {one_line(error)}") from error
    if hasattr(adapted.get_output_embeddings(), "base_layer"):
        raise BadInputError(
            "train.lora.target_modules: TRL cannot adapt the output head. Remove it."
        )


def _lora_config(spec: TrainSpec) -> Any:
    if spec.lora is None:
        return None
    return LoraConfig(
        r=spec.lora.rank,
        lora_alpha=spec.lora.alpha,
        target_modules=spec.lora.target_modules,
        task_type="CAUSAL_LM",
    )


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


class _Progress(TrainerCallback):  # type: ignore[misc]
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar = progress.bar("train", state.max_steps, "step", state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" in logs:
            self._bar.set_postfix(loss=logs["loss"], refresh=False)
        if "eval_loss" in logs:
            progress.say(
                f"train: validation loss {logs['eval_loss']:.4f} at step {state.global_step}"
            )

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar.close()
