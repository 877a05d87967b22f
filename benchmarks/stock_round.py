"""The baseline of `round`: one script, with `generate` for each turn and the stock SFTTrainer.

That trainer takes no weights, so it trains DRIFT's rows unweighted, which costs the same.
"""

import json
import sys
from statistics import fmean

from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from benchmarks import quickstart
from benchmarks.by_turn import Dialogue, generating, play_by_turn
from benchmarks.harness import timed
from benchmarks.round import SLICE
from driftline.core.records import Split
from driftline.models.chat import Chat
from driftline.models.loading import load_model

# The fastest of the settings that sample_embedded and train_short try.
_SAMPLING_BATCH, _TRAINING_BATCH = 32, 2


def main(folder: str) -> None:
    project = quickstart.project(SLICE)
    recipe, policy = project.recipe, project.pin_policy()
    chat, model = Chat.load(policy), load_model(policy, "float32")

    def play(per_task: int, *splits: Split) -> list[Dialogue]:
        spec = recipe.sample.rollout_spec(per_task=per_task)
        generate = generating(model.eval(), chat, spec, _SAMPLING_BATCH)
        return play_by_turn(generate, chat, spec, quickstart.tasks_of(project, *splits))

    with timed() as sampling:
        sample = play(recipe.sample.per_task, "train", "validation")
    with timed() as before:
        reference = play(1, "holdout")
    solved = {dialogue.task for dialogue in sample if dialogue.solved}
    rows = {
        split: [_row(d) for d in sample if d.task in solved and d.task.split == split]
        for split in ("train", "validation")
    }
    config = SFTConfig(
        output_dir=folder,
        num_train_epochs=1,
        learning_rate=recipe.train.learning_rate,
        per_device_train_batch_size=_TRAINING_BATCH,
        gradient_accumulation_steps=recipe.train.batch_size // _TRAINING_BATCH,
        train_sampling_strategy="group_by_length",
        activation_checkpointing=False,
        eval_strategy="epoch" if rows["validation"] else "no",
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        report_to="none",
        disable_tqdm=True,
    )
    with timed() as training:
        trainer = SFTTrainer(
            model=model,
            args=config,
            train_dataset=Dataset.from_list(rows["train"]),
            eval_dataset=Dataset.from_list(rows["validation"]) if rows["validation"] else None,
            processing_class=chat.tokenizer,
        )
        trainer.train()
        trainer.save_model()
    model.config.use_cache = True  # Trainer turns it off
    with timed() as after:
        trained = play(1, "holdout")
    stages = {"sample": sampling["seconds"], "train": training["seconds"]}
    stages["attempts"] = before["seconds"] + after["seconds"]
    attempts = {"reference": reference, "trained": trained}
    rates = {name: fmean(d.solved for d in played) for name, played in attempts.items()}
    print(json.dumps({"solved": rates, "stages": stages}))


def _row(dialogue: Dialogue) -> dict[str, list[int]]:
    context, reply = dialogue.conversation.context, dialogue.turns[-1].token_ids
    return {"input_ids": context + reply, "labels": [-100] * len(context) + reply}


if __name__ == "__main__":
    main(sys.argv[1])
