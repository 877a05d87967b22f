"""`estimate` on folders that hold only a config, and the refusal of a job that cannot fit."""

import json
import re
import shutil
from copy import deepcopy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import driftline
from driftline import BadInputError
from driftline.models.hardware import GB, Hardware
from driftline.models.shape import Shape
from driftline.training.examples import TokenRow
from driftline.training.lora import with_adapter
from driftline.training.memory import TrainingMemory
from driftline.training.model import RowModel
from driftline.training.settings import LoraSpec
from support.models import tiny_model

QWEN_7B = {
    "vocab_size": 152_064,
    "hidden_size": 3584,
    "intermediate_size": 18_944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32_768,
}
PARAMETERS = 7_615_616_512
SHIPPED = ["drift-7b", "drift-7b-lora", "drift-7b-qlora", "dmpo-7b", "mdpo-7b", "mkto-7b", "sft-7b"]


@pytest.fixture
def large(workspace):
    folder = workspace.folder / "large"
    AutoConfig.for_model("qwen2", **QWEN_7B).save_pretrained(folder)
    return {"policy.model": str(folder)}


@pytest.fixture
def on_one_card(monkeypatch):
    monkeypatch.setattr(Hardware, "here", lambda: Hardware.named("1x80"))


def estimated(workspace, gpus, settings):
    stages = driftline.estimate(
        workspace.recipe, gpus=gpus, overrides=settings, store=workspace.store
    )
    return {stage.stage: stage for stage in stages}


def on_math(workspace, name):
    workspace.recipe = driftline.init(name, folder=workspace.folder)
    for split in ("train", "test"):
        problems = (f"What is {n} + 1, in the {split} set?" for n in range(60))
        rows = [{"problem": one, "solution": "So $\\boxed{1}$.", "answer": "1"} for one in problems]
        workspace.write_tasks(rows, f"{split}.jsonl")
    return {"tasks.source": "train.jsonl", "tasks.holdout": "test.jsonl"}


@pytest.mark.parametrize("name", SHIPPED)
def test_a_7b_recipe_fits_the_hardware_in_its_first_line(workspace, large, name):
    settings = on_math(workspace, name) | large
    gpus = "x".join(re.search(r"(\d+) GPUs? of (\d+) GB", workspace.recipe.read_text()).groups())
    stages = estimated(workspace, gpus, settings)
    assert all(stage.fits for stage in stages.values())
    assert stages["train"].tokens > 0 and stages["evaluate"].memory_gb > 2 * PARAMETERS / GB


def test_on_policy_training_holds_the_larger_of_the_trainer_and_the_sampler(workspace, large):
    settings = on_math(workspace, "on-policy-sft-1.5b") | large | {"train.lora.rank": 8}
    stages = estimated(workspace, "1x80", settings)
    assert list(stages) == ["tasks", "train", "evaluate"] and stages["train"].fits
    assert not estimated(workspace, "1x12", settings | {"train.lora.quantize": "4bit"})[
        "train"
    ].fits


def test_a_trainer_that_shares_its_card_recomputes_activations_sooner(workspace, large):
    settings = on_math(workspace, "on-policy-sft-1.5b") | large | {"train.lora.rank": 8}
    beside_vllm = {"sample.sampler": {"kind": "vllm", "engine_args": {"enable_sleep_mode": False}}}
    alone, shared = (estimated(workspace, "1x100", settings | more) for more in ({}, beside_vllm))
    assert shared["train"].fits and shared["train"].memory_gb < alone["train"].memory_gb / 2


def test_replicated_ranks_hold_a_second_set_of_gradients(workspace, large):
    settings = large | {"train.gradient_checkpointing": True}
    one, two = (
        estimated(workspace, "2x200", settings | {"train.launch.processes": n})["train"].memory_gb
        for n in (1, 2)
    )
    assert two - one == pytest.approx(4 * PARAMETERS / GB, abs=0.11)


KEYS_AND_VALUES = 2 * 4 * 128  # numbers for a token, in one of that model's layers


@pytest.mark.parametrize(
    ("arguments", "saved"),
    [
        ({"quantization": "fp8"}, PARAMETERS),
        ({"kv_cache_dtype": "fp8_e4m3"}, 28 * KEYS_AND_VALUES * 32_768),
        ({"cpu_offload_gb": 5}, 5 * GB),
    ],
)
def test_the_engines_own_ways_to_save_memory_count(workspace, large, arguments, saved):
    usual, less = (
        estimated(workspace, "1x80", large | {"sample.sampler": {"kind": "vllm"} | more})["sample"]
        for more in ({}, {"engine_args": arguments})
    )
    assert usual.memory_gb - less.memory_gb == pytest.approx(saved / GB, abs=0.11)


def test_vllm_needs_no_room_for_what_a_sliding_window_has_passed(workspace, large):
    windows = {"use_sliding_window": True, "sliding_window": 1024, "max_window_layers": 4}
    sizes = QWEN_7B | {"max_position_embeddings": 131_072}
    memory = []
    for more in ({}, windows):
        AutoConfig.for_model("qwen2", **sizes | more).save_pretrained(large["policy.model"])
        stages = estimated(workspace, "1x80", large | {"sample.sampler": "vllm"})
        memory.append(stages["sample"].memory_gb)
    passed = 131_072 - 1024 - 16_384
    assert memory[0] - memory[1] == pytest.approx(24 * 2 * KEYS_AND_VALUES * passed / GB, abs=0.11)


def test_a_quantised_judge_counts_as_such(workspace, large):
    judge = {"kind": "rubric", "rubric": "Is it right?", "model": large["policy.model"]}
    judge["sampler"] = {"kind": "vllm", "engine_args": {"quantization": "fp8"}}
    score = estimated(workspace, "1x12", {"score.scorers.correct": judge})["score"]
    assert score.fits and score.memory_gb == pytest.approx(PARAMETERS / GB + 1, abs=0.1)


def test_tokens_count_a_prompt_once_and_every_turn_to_its_cap(workspace):
    settings = {"sample.environment": "single", "score.scorers": {"correct": "math"}}
    settings |= {"train.epochs": 3, "sample.max_tokens": 100, "policy.max_context": 500}
    four, five = (estimated(workspace, None, settings | {"sample.per_task": n}) for n in (4, 5))
    tasks = workspace.run("tasks").manifest.counts["train"]
    assert five["sample"].tokens - four["sample"].tokens == 100 * tasks
    assert five["train"].tokens == pytest.approx(3 * five["sample"].tokens, abs=3)


def test_the_command_prints_json_and_exits_with_2_if_a_stage_does_not_fit(workspace, large):
    result = workspace.cli(
        "estimate", "--gpus=2x80", "--json", f"--set=policy.model={large['policy.model']}"
    )
    stages = {stage.pop("stage"): stage for stage in json.loads(result.stdout)}
    assert result.returncode == 2 and [name for name in stages if not stages[name]["fits"]] == [
        "train"
    ]
    assert list(stages["train"]) == ["tokens", "memory_gb", "fits", "seconds"]
    assert stages["train"]["memory_gb"] > 16 * PARAMETERS / GB
    assert "train.launch.strategy=fsdp" in result.stderr and not workspace.take_calls()


def test_a_recipe_for_more_gpus_than_there_are_does_not_fit(workspace, capsys):
    assert not estimated(workspace, "2x80", {"train.launch.processes": 8})["train"].fits
    assert "needs 8 GPUs" in (said := capsys.readouterr().err) and "processes=2" in said


@pytest.mark.parametrize("gpus", ["8", "0x80", "eight", "8x"])
def test_hardware_that_cannot_be_read_is_refused(workspace, gpus):
    with pytest.raises(BadInputError, match="such as 8x80"):
        estimated(workspace, gpus, {})


def test_hardware_may_be_spelt_in_several_ways():
    assert {Hardware.named(one) for one in ("8x80", "8 X 80 GB", "8*80gb")} == {
        Hardware(8, 80 * GB, True)
    }


@pytest.mark.usefixtures("on_one_card")
def test_a_job_that_cannot_fit_is_refused_before_sampling_with_settings_that_would(
    workspace, large, model_folder
):
    for file in model_folder.iterdir():
        if file.name.startswith(("tokenizer", "chat_template")):
            shutil.copy(file, large["policy.model"])
    with pytest.raises(BadInputError, match=r"train stage needs up to 1\d\d GB") as refusal:
        workspace.run("train", large)
    assert not workspace.take_calls()
    key, value = re.search(r"would fit with (\S+)=(\d+)", str(refusal.value)).groups()
    workspace.check(large | {key: int(value)})
    workspace.check(large | {"allow_too_large": True})
    assert workspace.run("sample", large).manifest.counts["trajectories"]


def test_a_layer_that_has_both_attention_and_a_state_counts_its_keys_and_values():
    sizes = {"num_hidden_layers": 3, "num_key_value_heads": 2, "head_dim": 8}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("falcon_h1", **sizes))
    assert Shape.of(model).cached == 3 * 2 * 2 * 8


@pytest.mark.parametrize(("card", "recomputes"), [("1x80", False), ("1x40", True)])
def test_activations_are_recomputed_only_on_a_card_that_needs_it(card, recomputes):
    sizes = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12}
    with torch.device("meta"):
        model = tiny_model("qwen2", **QWEN_7B | sizes, head_dim=128)
    memory = TrainingMemory.of_model(model, None, Hardware.named(card), True)
    assert memory.needs_recomputing(8192) == recomputes


@pytest.mark.parametrize("lora", [None, LoraSpec(rank=1)], ids=["full", "lora"])
@pytest.mark.parametrize("bf16", [False, True])
def test_predicted_activations_are_those_that_autograd_keeps(bf16, lora):
    sizes = {"hidden_size": 64, "intermediate_size": 320, "num_hidden_layers": 4, "head_dim": 16}
    model = tiny_model("qwen2", **sizes).to(torch.bfloat16 if bf16 and lora else torch.float32)
    memory = TrainingMemory.of_model(deepcopy(model).to("meta"), lora, Hardware.named("1x80"), bf16)
    if lora:
        with_adapter(model, lora)
    row_model = RowModel.of(model, bf16)

    def kept(rows):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        one_target = [
            TokenRow(ids=[[n] * 21], turn=[[0] * 20 + [1]], reference=[]) for n in range(rows)
        ]
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            row_model.tokens(one_target)
        return sum(tensor.untyped_storage().nbytes() for tensor in storages.values())

    assert memory.activations(100) == pytest.approx(kept(6) - kept(1), rel=0.15)
