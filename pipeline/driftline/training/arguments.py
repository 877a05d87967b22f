"""A recipe's `train` section as TRL's arguments."""

import dataclasses
import tempfile
from typing import Any

import torch
from transformers import Trainer, get_scheduler
from transformers.integrations import get_reporting_integration_callbacks
from trl import SFTConfig

from driftline.core.errors import BadInputError, one_line, suggest
from driftline.training.loading import uses_bf16
from driftline.training.settings import TrainSpec

_SILENT = {"report_to": "none", "push_to_hub": False, "save_total_limit": None}
"""For a rank that must report, upload and delete nothing."""


def trl_arguments(
    spec: TrainSpec,
    folder: str,
    *,
    seed: int,
    tasks_per_step: int,
    validating: bool,
    recompute: bool,
    is_silent: bool = False,
) -> Any:
    known = [field.name for field in dataclasses.fields(SFTConfig) if field.init]
    for name in sorted(spec.trl.keys() - known):
        raise BadInputError(
            f"train.trl.{name}: not an argument of SFTConfig. {suggest(name, known)}"
        )
    validation = "no" if not validating else "steps" if spec.validate_every else "epoch"
    # transformers 5.23 renamed it.
    recompute_name = next(
        n for n in ("activation_checkpointing", "gradient_checkpointing") if n in known
    )
    arguments = {
        "output_dir": folder,
        "seed": seed % 2**32,
        "learning_rate": spec.learning_rate,
        "lr_scheduler_type": "constant_with_warmup",
        "warmup_steps": spec.warmup,
        "num_train_epochs": spec.epochs,
        "max_steps": spec.max_steps or -1,
        "weight_decay": spec.weight_decay,
        "max_grad_norm": spec.max_grad_norm,
        "per_device_train_batch_size": tasks_per_step,
        "per_device_eval_batch_size": tasks_per_step,
        "bf16": uses_bf16(spec),
        recompute_name: recompute,
        "use_cpu": not torch.cuda.is_available(),
        "eval_strategy": validation,
        "eval_steps": spec.validate_every,
        "load_best_model_at_end": spec.keep_best,
        "save_strategy": validation if spec.keep_best else "no",
        "save_steps": spec.validate_every or 500,
        "save_total_limit": 2,
        "logging_steps": 1,
        "report_to": "none",
        "disable_tqdm": True,
        "max_length": None,
        "remove_unused_columns": False,
        "dataloader_pin_memory": False,
        "dataset_kwargs": {"skip_prepare_dataset": True},  # TRL would tokenise again, and cut
    }
    try:
        config = SFTConfig(**arguments | spec.trl | (_SILENT if is_silent else {}))
    except (ValueError, TypeError, ImportError) as error:
        raise BadInputError(
            f"train.trl: TRL refuses these arguments ({one_line(error)})"
        ) from error
    if config.n_gpu > 1:  # otherwise Trainer reaches for DataParallel, which TRL refuses
        config._n_gpu = 1
    return config


def check_arguments(spec: TrainSpec) -> None:
    """Checks TRL's arguments early, so that a mistake does not show only after sampling."""
    spec.launch.check(torch.cuda.device_count())
    with tempfile.TemporaryDirectory() as folder:
        config = trl_arguments(
            spec, folder, seed=0, tasks_per_step=1, validating=True, recompute=False
        )
    try:
        for logger in get_reporting_integration_callbacks(config.report_to):
            logger()
        Trainer.get_optimizer_cls_and_kwargs(config, torch.nn.Linear(1, 1))
        optimiser = torch.optim.SGD([torch.zeros(1)], lr=config.learning_rate)
        get_scheduler(config.lr_scheduler_type, optimiser, 1, 10, config.lr_scheduler_kwargs)
    except (ValueError, TypeError, RuntimeError, ImportError) as error:
        raise BadInputError(f"train.trl: training could not start ({one_line(error)})") from error
