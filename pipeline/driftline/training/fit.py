"""One training run: load the policy, train it or resume, and save a plain model."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PrinterCallback, set_seed

from driftline.core import progress
from driftline.models.chat import Chat
from driftline.models.hardware import Hardware
from driftline.models.policy import Policy
from driftline.store.artifacts import Draft
from driftline.training.arguments import trl_arguments
from driftline.training.checkpoints import Checkpoints, last_whole_checkpoint
from driftline.training.collapse import collapse_warning
from driftline.training.heads import add_heads
from driftline.training.loading import load_for_ranks
from driftline.training.log import ProgressBar, log_rows
from driftline.training.lora import with_adapter
from driftline.training.memory import TrainingMemory
from driftline.training.model import RowModel, explaining_shortages, save_model
from driftline.training.objective import Objective
from driftline.training.on_policy import OnPolicyTrainer
from driftline.training.parallel import parallelise
from driftline.training.ranks import Ranks
from driftline.training.settings import TrainSpec
from driftline.training.trainers import ObjectiveTrainer


@dataclass(frozen=True)
class Fit:
    policy: Policy
    spec: TrainSpec
    objective: Objective
    seed: int
    tasks_per_step: int
    longest_example: int
    round: int = 1
    is_online: bool = False
    """Training samples its own examples, round after round."""
    gpu_share: float = 1
    """How much of its GPU the trainer may fill, where other models keep the rest."""
    heads: Mapping[str, float] = field(default_factory=dict)
    """If examples have a `head`: each one's name, and its share in the saved model's."""

    @explaining_shortages()
    def trainer(self, train: Any, validation: Any, folder: Path) -> Any:
        spec, objective, ranks = self.spec, self.objective, Ranks.current()
        if ranks.is_first:
            ranks.hand_out(partial(self._assist, train, validation, folder))
        model = load_for_ranks(self.policy, spec, ranks)
        set_seed(self.seed % 2**32)  # for the first values of an adapter or of heads
        if self.heads:
            add_heads(model, self.heads)
        trained = with_adapter(model, spec.lora) if spec.lora else model
        parallel = parallelise(trained, spec.launch.strategy, ranks)
        row_model = RowModel.set_up(model, spec, objective.scoring_temperature, parallel)
        recompute = spec.gradient_checkpointing
        if recompute is None:
            hardware = Hardware.here().part(self.gpu_share)
            memory = TrainingMemory.of(self.policy, spec, hardware, ranks.count)
            tokens = max(row_model.budget, self.longest_example)
            recompute = ranks.from_first(partial(memory.needs_recomputing, tokens))
        kind = OnPolicyTrainer if self.is_online else ObjectiveTrainer
        trainer: Any = kind(
            objective,
            row_model,
            stop_on_collapse=spec.stop_on_collapse,
            model=trained,
            args=trl_arguments(
                spec,
                str(folder),
                seed=self.seed,
                tasks_per_step=self.tasks_per_step,
                validating=len(validation) > 0,
                recompute=recompute,
                is_silent=not ranks.is_first,
            ),
            train_dataset=train,
            eval_dataset=validation if len(validation) else None,
            processing_class=Chat.load(self.policy).tokenizer,
            callbacks=[Checkpoints(spec.checkpoint_minutes, ranks)],
        )
        trainer.remove_callback(PrinterCallback)
        if ranks.is_first:
            trainer.add_callback(ProgressBar())
        return trainer

    @explaining_shortages()
    def run(self, trainer: Any, draft: Draft) -> None:
        """Trains, and writes the model and its `training_log` into the draft."""
        save = partial(save_model, trainer, self.spec, self.policy, draft.path, draft.scratch)
        self._train(trainer, draft.scratch, save)
        if (events := draft.scratch / "runs").is_dir():  # where TensorBoard logs
            shutil.copytree(events, draft.path / "runs", dirs_exist_ok=True)
        state = trainer.state
        draft.write_shard(0, {"training_log": log_rows(state, self.round)})
        draft.counts["steps"] = state.global_step
        if warning := collapse_warning(state):  # it was printed when it happened
            draft.warnings.append(warning)
        draft.details |= {
            "forward": trainer.row_model.forward.name,
            "bf16": trainer.args.bf16,
            "epochs": state.epoch,
            "kept_step": state.best_global_step if self.spec.keep_best else state.global_step,
            "ranks": trainer.row_model.parallel.ranks.count,
        }

    @explaining_shortages()
    def _assist(self, train: Any, validation: Any, folder: Path) -> None:
        """What the other ranks do while the first calls `trainer` and `run`."""
        self._train(self.trainer(train, validation, folder), folder, save=lambda: None)

    def _train(self, trainer: Any, folder: Path, save: Callable[[], None]) -> None:
        parallel = trainer.row_model.parallel
        find = partial(last_whole_checkpoint, folder, needs_the_best=self.spec.keep_best)
        if (checkpoint := parallel.ranks.from_first(find)) and parallel.ranks.is_first:
            progress.say(f"train: resuming from {checkpoint.name}")
        try:
            trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        finally:  # so that an error gets a line of its own
            if bar := trainer.pop_callback(ProgressBar):
                bar.close()
        parallel.save(save)
