"""`python -m benchmarks.stock_grpo_tools FOLDER RATE TASKS...`: GRPO on the calculator recipe.

TRL's GRPOTrainer samples, calls the tool and trains. The prompts, the tool and the verifier are
the recipe's. After each number of TASKS it writes FOLDER/TASKS: the model, and its cost so far.
"""

import json
import runpy
import sys
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

import psutil
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOTrainer

from benchmarks.quickstart import tasks_of
from benchmarks.stock_grpo import grpo_config
from benchmarks.studies import CALCULATOR
from driftline.core.records import ToolSchema, Turn
from driftline.distributed.process import keep_freed_memory
from driftline.executor.plan import Project
from driftline.models.chat import Chat
from driftline.models.loading import load_model
from driftline.models.tool_calls import read_calls
from driftline.recipe.loading import RecipeText
from driftline.scorers.base import judge

_TASKS_PER_STEP = 4


class _Tool(dict[str, Any]):
    """A schema that can be called. From a function, TRL would write another schema than ours."""

    def __init__(self, schema: ToolSchema, file: Path) -> None:
        super().__init__(schema)
        self.__name__ = schema["function"]["name"]
        self._function = runpy.run_path(str(file))[self.__name__]

    def __call__(self, **arguments: Any) -> Any:
        return self._function(**arguments)


class _Trainer(GRPOTrainer):
    tokens_sampled = 0

    def _generate_single_turn(self, *arguments: Any, **options: Any) -> Any:
        generated = super()._generate_single_turn(*arguments, **options)  # type: ignore[no-untyped-call]
        self.tokens_sampled += sum(map(len, generated[0]))
        return generated


class _Checkpoints(TrainerCallback):
    """A model's seconds run from the start of the process, and leave out the earlier saves."""

    def __init__(self, trainer: _Trainer, tokenizer: Any, sizes: Collection[int]) -> None:
        self._trainer, self._tokenizer, self._sizes = trainer, tokenizer, sizes
        self._start = psutil.Process().create_time()

    def on_step_end(self, args: Any, state: Any, *_: Any, model: Any, **__: Any) -> None:
        if (played := state.global_step * _TASKS_PER_STEP) not in self._sizes:
            return
        folder, began = Path(args.output_dir, str(played)), time.time()
        model.save_pretrained(folder)
        self._tokenizer.save_pretrained(folder)
        cost = {
            "seconds": time.time() - self._start,
            "tokens_sampled": self._trainer.tokens_sampled,
        }
        (folder / "cost.json").write_text(json.dumps(cost))
        self._start += time.time() - began


def _reading_calls(chat: Chat, schemas: list[ToolSchema]) -> Any:
    """The tokenizer, with our parser: TRL has none for this model's calls."""

    def parse_response(ids: list[int], *, prefix: list[int], **_: Any) -> dict[str, Any]:
        is_cut_off = ids[-1] not in chat.stop_ids
        reply = chat.read(ids, chat.decode(prefix), schemas, is_cut_off=is_cut_off).text
        calls = [] if is_cut_off else read_calls(reply)
        functions = [{"name": call.name, "arguments": call.arguments} for call in calls]
        tool_calls = [{"type": "function", "function": function} for function in functions]
        return {"role": "assistant", "content": reply, "tool_calls": tool_calls}

    chat.tokenizer.response_template = {"fields": {}}
    chat.tokenizer.parse_response = parse_response
    return chat.tokenizer


def main(folder: Path, rate: float, sizes: list[int]) -> None:
    keep_freed_memory()  # as ours does, so that the allocator decides nothing
    settings = {**CALCULATOR.settings, "tasks.limit": max(sizes)}
    project = Project(RecipeText.read(CALCULATOR.recipe, settings), folder / "store")
    recipe, policy, tasks = project.recipe, project.pin_policy(), tasks_of(project, "train")
    sample, chat = recipe.sample, Chat.load(policy)
    schemas = sample.environment.tools()

    def solved(
        completions: list[Any], completion_ids: list[list[int]], number: list[int], **_: Any
    ) -> list[float]:
        def value(messages: list[Any], ids: list[int], place: int) -> float:
            if ids[-1] not in chat.stop_ids or messages[-1].get("tool_calls"):
                return 0.0
            answer = Turn.unsampled(messages[-1]["content"])
            return float(judge(recipe.scorers["correct"], tasks[place], answer).correct)

        return list(map(value, completions, completion_ids, number))

    config = grpo_config(
        recipe,
        output_dir=str(folder),
        learning_rate=rate,
        max_steps=max(sizes) // _TASKS_PER_STEP,
        per_device_train_batch_size=sample.per_task,
        gradient_accumulation_steps=_TASKS_PER_STEP,
        max_tool_calling_iterations=sample.environment.max_turns - 1,
        bf16=False,
        logging_steps=1,
    )
    rows = [{"prompt": task.opening, "number": number} for number, task in enumerate(tasks)]
    trainer = _Trainer(
        model=load_model(policy, "float32"),
        reward_funcs=solved,
        args=config,
        train_dataset=Dataset.from_list(rows),
        processing_class=_reading_calls(Chat.load(policy), schemas),
        tools=[_Tool(schema, CALCULATOR.recipe.with_suffix(".py")) for schema in schemas],
    )
    trainer.add_callback(_Checkpoints(trainer, chat.tokenizer, sizes))
    trainer.train()


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]), list(map(int, sys.argv[3:])))
