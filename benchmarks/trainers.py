"""Stock TRL's trainers and ours, on the same rows and with the same number of updates.

The clock runs from a loaded model to the last update.
"""

import gc
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, disable_progress_bars
from transformers import PrinterCallback
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from benchmarks.harness import Figures, timed
from benchmarks.subjects import Subject, padding_tokenizer
from driftline.distributed.process import keep_freed_memory
from driftline.training.batches import Batch, PairBatch
from driftline.training.examples import Example, TokenRow, as_dataset
from driftline.training.lora import quantise, with_adapter
from driftline.training.model import RowModel, reference_logprobs
from driftline.training.objective import Objective
from driftline.training.trainers import ObjectiveTrainer


@dataclass(frozen=True)
class Workload:
    subject: Subject
    tasks: list[list[Example]]
    tasks_per_step: int
    lora: Any = None
    """As a recipe's `train.lora`, for our side alone."""
    recompute: bool = False

    @property
    def examples(self) -> list[Example]:
        return [example for task in self.tasks for example in task]

    @property
    def rows(self) -> list[TokenRow]:
        return [row for example in self.examples for row in example["rows"]]

    @property
    def examples_per_step(self) -> int:
        return self.tasks_per_step * len(self.tasks[0])

    @property
    def is_paired(self) -> bool:
        return len(self.examples[0]["rows"]) == 2


# The losses of DRIFT and M-DPO. Their `Method`s need pydantic, which a bare GPU machine lacks.
class WeightedNll(Objective):
    def loss(self, batch: Batch) -> torch.Tensor:
        return -batch.weight * batch.mean_logprob


class Dpo(Objective):
    needs_reference = True

    def loss(self, batch: PairBatch) -> torch.Tensor:
        gap = batch.chosen.log_ratio - batch.rejected.log_ratio
        return -torch.nn.functional.logsigmoid(0.1 * gap)


class _TokenisedDPOTrainer(DPOTrainer):  # type: ignore[misc]
    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset  # it takes only text otherwise, and ours is not charged for tokenising


def stock_sft(work: Workload, batch: int, **settings: Any) -> Figures:
    rows = [
        {"input_ids": ids, "labels": [i if t else -100 for i, t in zip(ids, turn, strict=True)]}
        for row in work.rows
        for ids, turn in zip(row["ids"], row["turn"], strict=True)
    ]
    with _training(work) as (model, arguments, figures):
        config = SFTConfig(**arguments, **_batches(work, batch), **settings)
        _train(SFTTrainer, model=model, args=config, train_dataset=Dataset.from_list(rows))
    return figures


def stock_dpo(work: Workload, batch: int, *, precompute: bool) -> Figures:
    pairs = []
    for chosen, rejected in (example["rows"] for example in work.examples):
        start = chosen["turn"][0].index(1)
        ids = {"prompt_ids": chosen["ids"][0][:start], "chosen_ids": chosen["ids"][0][start:]}
        pairs.append(ids | {"rejected_ids": rejected["ids"][0][start:]})
    reference = None if precompute else work.subject.load()
    with _training(work) as (model, arguments, figures):
        config = DPOConfig(
            **arguments, **_batches(work, batch), precompute_ref_log_probs=precompute
        )
        models = {"model": model, "ref_model": reference}
        _train(_TokenisedDPOTrainer, **models, args=config, train_dataset=Dataset.from_list(pairs))
    return figures


def ours(work: Workload, *, padded: bool = False) -> Figures:
    keep_freed_memory()  # as the process of every stage does
    with _training(work) as (model, arguments, figures):
        trained = with_adapter(model, work.lora) if work.lora else model
        row_model = RowModel.of(model, bf16=work.subject.on_gpu, padded=padded)
        arguments |= {"per_device_train_batch_size": work.tasks_per_step}
        arguments |= {"remove_unused_columns": False}
        config = SFTConfig(**arguments, dataset_kwargs={"skip_prepare_dataset": True})
        if work.is_paired:
            for row, values in zip(
                work.rows, reference_logprobs(row_model, work.rows), strict=True
            ):
                row["reference"] = values
        objective = Dpo() if work.is_paired else WeightedNll()
        data = as_dataset(work.tasks, Path(config.output_dir, "train.arrow"))
        log = _train(
            ObjectiveTrainer, objective, row_model, model=trained, args=config, train_dataset=data
        )
    computed = sum(entry.get("computed_tokens", 0) for entry in log)
    return figures | {"forward": row_model.forward.name, "packed_tokens": round(computed)}


@contextmanager
def _training(work: Workload) -> Iterator[tuple[Any, dict[str, Any], Figures]]:
    """A fresh model, the arguments that both sides share, and a running clock."""
    disable_progress_bars()
    gc.collect()  # the last run's trainer
    on_gpu = work.subject.on_gpu
    model = work.subject.load(torch.bfloat16 if work.lora and on_gpu else torch.float32)
    if work.lora and work.lora.quantize:
        quantise(model, work.subject.device)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    recompute = ("activation_checkpointing", "gradient_checkpointing")  # transformers renamed it
    with tempfile.TemporaryDirectory() as folder, timed() as figures:
        arguments = {
            "output_dir": folder,
            "num_train_epochs": 1,
            "learning_rate": 1e-6,
            "use_cpu": not on_gpu,
            "bf16": on_gpu,
            next(
                name for name in recompute if name in SFTConfig.__dataclass_fields__
            ): work.recompute,
            "max_length": None,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
            "dataloader_pin_memory": on_gpu,
        }
        yield model, arguments, figures
        if on_gpu:
            torch.cuda.synchronize()


def _batches(work: Workload, batch: int) -> dict[str, int]:
    accumulation = work.examples_per_step // batch
    return {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}


def _train(kind: Callable[..., Any], *first: Any, **named: Any) -> list[dict[str, float]]:
    named["args"]._n_gpu = min(1, named["args"].n_gpu)
    trainer = kind(*first, **named, processing_class=padding_tokenizer())
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return list(trainer.state.log_history)
