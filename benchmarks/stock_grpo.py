"""`python -m benchmarks.stock_grpo FOLDER SEED RATE SECONDS` trains, and prints its steps.

It trains on first attempts, which are what is evaluated, with the quickstart's cap and verifier.
"""

import sys
import time
from typing import Any

import psutil
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks import quickstart
from driftline.core.records import Turn
from driftline.models.chat import Chat
from driftline.models.loading import load_model
from driftline.recipe.sections import Recipe
from driftline.scorers.base import judge

_ROWS_AT_ONCE = 8


class _Deadline(TrainerCallback):
    """The rate falls linearly to 0, as DRIFT's does. The run ends with the step nearest to it."""

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._start = time.time()

    def on_step_begin(self, args: Any, *_: Any, optimizer: Any, **__: Any) -> None:
        left = (self._deadline - time.time()) / (self._deadline - self._start)
        for group in optimizer.param_groups:
            group["lr"] = args.learning_rate * max(0, left)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        per_step = (time.time() - self._start) / state.global_step
        control.should_training_stop = time.time() + per_step / 2 > self._deadline


def grpo_config(recipe: Recipe, **settings: Any) -> GRPOConfig:
    """Samples as the recipe does, and spends no time on saving memory."""
    return GRPOConfig(
        lr_scheduler_type="constant",
        num_generations=recipe.sample.per_task,
        max_completion_length=recipe.sample.max_tokens,
        temperature=recipe.sample.temperature,
        activation_checkpointing=False,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )


def main(folder: str, seed: int, rate: float, seconds: float) -> None:
    project = quickstart.project({})
    recipe, policy = project.recipe, project.pin_policy()
    chat, tasks = Chat.load(policy), quickstart.tasks_of(project, "train")

    def solved(completion_ids: list[list[int]], number: list[int], **_: Any) -> list[float]:
        def value(ids: list[int], place: int) -> float:
            ending: Any = "stop" if ids[-1] in chat.stop_ids else "max_tokens"
            turn = Turn(1, chat.decode(ids[:-1]), ids, [], ending, 0, [], 0)
            return float(judge(recipe.scorers["correct"], tasks[place], turn).correct)

        return list(map(value, completion_ids, number))

    config = grpo_config(
        recipe,
        output_dir=folder,
        seed=seed,
        learning_rate=rate,
        max_steps=10_000,
        per_device_train_batch_size=_ROWS_AT_ONCE,
        gradient_accumulation_steps=recipe.train.batch_size // _ROWS_AT_ONCE,
        bf16=False,
    )
    rows = [{"prompt": task.opening, "number": number} for number, task in enumerate(tasks)]
    trainer = GRPOTrainer(
        model=load_model(policy, "float32"),
        reward_funcs=solved,
        args=config,
        train_dataset=Dataset.from_list(rows),
        processing_class=chat.tokenizer,
        callbacks=[_Deadline(psutil.Process().create_time() + seconds)],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    trainer.save_model()
    print(trainer.state.global_step)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]), float(sys.argv[4]))
