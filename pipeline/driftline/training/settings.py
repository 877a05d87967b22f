"""The `train` section of a recipe. It validates without torch."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, JsonValue, field_validator, model_validator

from driftline.core.spec import IF_SET, RUNTIME, Spec
from driftline.distributed.placement import LaunchSpec

Method = Literal["drift", "mdpo", "mkto", "dmpo", "on_policy_sft", "sft", "awr", "rise", "refuel"]
METHODS: tuple[Method, ...] = get_args(Method)

# Where a method's paper or released code departs from the defaults below, which are DRIFT's.
_METHOD_DEFAULTS: dict[str, dict[str, Any]] = {
    "mdpo": {"learning_rate": 4e-7, "batch_size": 32},
    "mkto": {"learning_rate": 2e-7, "batch_size": 32},
    "dmpo": {"learning_rate": 1e-6, "batch_size": 32, "epochs": 3},
    "on_policy_sft": {"learning_rate": 1e-6, "batch_size": 256, "weight_decay": 0.01, "warmup": 0},
    "refuel": {"learning_rate": 3e-7},
}
_USED_ONLY_BY = {
    "self_normalised": ("drift",),
    "thinning": ("drift",),
    "beta": ("mdpo", "mkto", "dmpo"),
    "nll_coef": ("mdpo",),
    "stop_on_collapse": ("mdpo", "mkto", "dmpo", "refuel"),
    "gamma": ("dmpo",),
    "desirable_weight": ("mkto",),
    "undesirable_weight": ("mkto",),
    "data": ("sft",),
    "eta": ("refuel",),
    "temperature": ("refuel",),
}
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


class TrainSpec(Spec):
    method: Method = "drift"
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

    self_normalised: bool = False
    thinning: float = Field(default=0.1, ge=0, le=1)
    beta: float = Field(default=0.1, gt=0)
    nll_coef: float = Field(default=0.0, ge=0)
    gamma: float = Field(default=0.7, ge=0, le=1)
    desirable_weight: float = Field(default=1.0, ge=0)
    undesirable_weight: float = Field(default=1.0, ge=0)
    data: Literal["auto", "demonstrations", "successes"] = "auto"
    eta: float = Field(default=1.0, gt=0)
    temperature: float = Field(default=1.0, gt=0)
    stop_on_collapse: Annotated[bool, IF_SET] = False

    allow_no_signal: Annotated[bool, RUNTIME] = False
    forward: Annotated[Literal["auto", "padded"], RUNTIME] = "auto"
    micro_batch_tokens: Annotated[int | None, RUNTIME] = Field(default=None, ge=1)
    gradient_checkpointing: Annotated[bool | None, RUNTIME] = None
    checkpoint_minutes: Annotated[float, RUNTIME] = Field(default=15, ge=0)
    launch: Annotated[LaunchSpec, RUNTIME] = LaunchSpec()

    @model_validator(mode="before")
    @classmethod
    def _take_the_methods_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return _METHOD_DEFAULTS.get(str(given.get("method")), {}) | given

    @model_validator(mode="after")
    def _suits_the_loop(self) -> Self:
        if self.method == "on_policy_sft" and (
            self.epochs != 1 or self.max_steps or self.keep_best
        ):
            raise ValueError(
                "on_policy_sft trains once on each round and keeps the last model. Set `rounds` "
                "instead of epochs, max_steps or keep_best"
            )
        if self.method == "on_policy_sft" and self.launch.strategy == "fsdp":
            raise ValueError(
                "on_policy_sft samples from the weights of one rank, which under fsdp holds only a "
                "part of them. Set launch.strategy to ddp, and if need be, train a `lora`"
            )
        return self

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

    @property
    def uses_pairs(self) -> bool:
        return self.method in ("mdpo", "dmpo", "refuel")

    @property
    def weighs_turns(self) -> bool:
        return self.method in ("awr", "rise")

    @property
    def scoring_temperature(self) -> float:
        return 1.0 if "temperature" in self.unused else self.temperature

    @property
    def uses_reference(self) -> bool:
        return self.uses_pairs or self.method == "mkto"

    @property
    def unused(self) -> set[str]:
        """The settings that belong to other methods."""
        return {name for name, users in _USED_ONLY_BY.items() if self.method not in users}

    def identity(self) -> dict[str, Any]:
        hashed = {k: v for k, v in self.trl.items() if not k.startswith(_RUNTIME_PREFIXES)}
        used = {k: v for k, v in super().identity().items() if k not in self.unused}
        return used | {"trl": hashed}
