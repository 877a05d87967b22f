"""The settings of the training loop, which all methods share. They validate without torch."""

from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, field_validator

from driftline.core.spec import IF_SET, RUNTIME, Spec
from driftline.distributed.placement import LaunchSpec

_NEVER_CUT = "rows are never cut or re-tokenised; train.max_length drops long ones"
_NOT_PASSED_THROUGH = {
    **{
        name: f"set train.{ours} instead"
        for name, ours in {
            "learning_rate": "learning_rate",
            "num_train_epochs": "epochs",
            "max_steps": "max_steps",
            "warmup_steps": "warmup",
            "warmup_ratio": "warmup",
            "weight_decay": "weight_decay",
            "max_grad_norm": "max_grad_norm",
            "per_device_train_batch_size": "batch_size",
            "gradient_accumulation_steps": "batch_size and train.micro_batch_tokens",
            "auto_find_batch_size": "micro_batch_tokens",
            "bf16": "precision",
            "fp16": "precision",
            "gradient_checkpointing": "gradient_checkpointing",
            "activation_checkpointing": "gradient_checkpointing",
            "eval_strategy": "validate_every",
            "eval_steps": "validate_every",
            "load_best_model_at_end": "keep_best",
            "metric_for_best_model": "keep_best",
            **{name: name for name in ("beta", "desirable_weight", "undesirable_weight")},
        }.items()
    },
    **dict.fromkeys(("max_length", "truncation_mode", "packing", "padding_free"), _NEVER_CUT),
    **dict.fromkeys(
        ("loss_type", "label_smoothing_factor", "assistant_only_loss", "completion_only_loss"),
        "train.method defines the loss",
    ),
    **dict.fromkeys(
        ("chat_template_path", "eos_token", "model_init_kwargs"), "the policy section sets this"
    ),
    **dict.fromkeys(("fsdp", "deepspeed"), "set train.launch instead"),
    **dict.fromkeys(("output_dir", "resume_from_checkpoint"), "the store decides this"),
    **dict.fromkeys(("dataset_kwargs", "remove_unused_columns"), "the trainer depends on it"),
    "train_sampling_strategy": "a step takes whole tasks, and is packed without padding",
    "dataloader_drop_last": "no row is dropped silently",
    "save_only_model": "a resumed run needs the optimiser's state",
    "hub_token": "secrets stay out of recipes; set HF_TOKEN",
}
_RUNTIME_PREFIXES = (
    *("report_to", "run_name", "project", "trackio_", "log_", "logging_", "disable_tqdm"),
    *("save_", "dataloader_", "hub_", "push_to_hub"),
)


class LoraSpec(Spec):
    rank: int = Field(default=16, ge=1)
    alpha: float = Field(default=32, gt=0)
    target_modules: str | list[str] = "all-linear"
    quantize: Annotated[Literal["4bit"] | None, IF_SET] = None


class TrainSpec(Spec):
    learning_rate: float = Field(default=5e-6, gt=0)
    epochs: float = Field(default=1, gt=0)
    max_steps: int | None = Field(default=None, ge=1)
    batch_size: int = Field(default=128, ge=1)
    warmup: float = Field(default=0.1, ge=0)
    weight_decay: float = Field(default=0.1, ge=0)
    max_grad_norm: float = Field(default=1.0, ge=0)
    max_length: int | None = Field(default=None, ge=2)
    lora: LoraSpec | None = None
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    save_dtype: Annotated[Literal["float32", "bfloat16", "float16"], IF_SET] = "float32"
    validate_every: int | None = Field(default=None, ge=1)
    keep_best: bool = False
    trl: dict[str, JsonValue] = {}
    stop_on_collapse: Annotated[bool, IF_SET] = False

    allow_no_signal: Annotated[bool, RUNTIME] = False
    forward: Annotated[Literal["auto", "padded"], RUNTIME] = "auto"
    micro_batch_tokens: Annotated[int | None, RUNTIME] = Field(default=None, ge=1)
    gradient_checkpointing: Annotated[bool | None, RUNTIME] = None
    checkpoint_minutes: Annotated[float, RUNTIME] = Field(default=15, ge=0)
    launch: Annotated[LaunchSpec, RUNTIME] = LaunchSpec()

    @field_validator("warmup")
    @classmethod
    def _a_share_or_steps(cls, warmup: float) -> float:
        if warmup > 1 and not warmup.is_integer():
            raise ValueError(f"expected a share below 1 or a whole number of steps, not {warmup:g}")
        return warmup

    @field_validator("trl")
    @classmethod
    def _can_be_passed_through(cls, given: dict[str, JsonValue]) -> dict[str, JsonValue]:
        for name in sorted(given.keys() & _NOT_PASSED_THROUGH):
            raise ValueError(f"{name} is not passed to TRL: {_NOT_PASSED_THROUGH[name]}")
        return given

    def identity(self) -> dict[str, Any]:
        hashed = {k: v for k, v in self.trl.items() if not k.startswith(_RUNTIME_PREFIXES)}
        return super().identity() | {"trl": hashed}
