"""What training saves is the model that it trained, and loads wherever the original did."""

import json
import re
import shutil
from functools import cache, partial

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model, load_peft_weights
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from driftline.core.errors import DriftlineError
from driftline.models.loading import load_model, model_without_weights
from driftline.models.policy import Policy, PolicySpec
from driftline.models.saving import write_model
from driftline.recipe.training import TrainSection
from driftline.store.lookups import Lookups
from driftline.training.compatibility import corrections
from driftline.training.lora import check_lora
from driftline.training.model import save_model
from driftline.training.on_policy import LiveModel
from driftline.training.settings import TrainSpec
from support.checkpoints import (
    MULTIMODAL,
    PROCESSOR_FILES,
    TEXT_ONLY,
    rewrite,
    save_checkpoint,
    save_mxfp4,
    tensors_in,
)
from support.models import reference_logprobs, save_tiny
from support.on_policy import ONE_STEP_A_ROUND
from support.training import example_of, policy_in, row_of, trainer_for, trajectory

PROBE = list(range(40, 64))
LORA = {"rank": 4}
ON_EMBEDDINGS = LORA | {"target_modules": ["q_proj", "v_proj", "embed_tokens"]}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda kind: save_checkpoint(tmp_path_factory.mktemp(kind), kind))


def untrained(original, folder, **settings):
    fixed = {"learning_rate": 0.01, "warmup": 0, "weight_decay": 1.0, "precision": "float32"}
    spec = TrainSection(method="sft", max_steps=2, **fixed | settings)
    tasks = [
        [example_of(spec.method, row_of(trajectory(str(n), [50 + n, 51, 52])))] for n in range(2)
    ]
    folder.mkdir(exist_ok=True)
    trainer = trainer_for(spec, original, tasks, folder)
    trainer.spec = spec
    return trainer


def train_and_save(original, folder, **settings):
    trainer = untrained(original, folder / "scratch", **settings)
    trainer.train()
    save_model(trainer, trainer.spec, policy_in(original), folder, folder / "scratch")
    return trainer


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def load_plainly(folder):
    [name] = config_in(folder)["architectures"]
    loader = getattr(transformers, name)
    model, report = loader.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


@torch.no_grad()
def assert_same_model(one, other):
    logprobs = [reference_logprobs(model.eval(), PROBE) for model in (one, other)]
    assert_close(*logprobs, atol=1e-4, rtol=0)


def changed_tensors(original, saved):
    before, after = tensors_in(original), tensors_in(saved)
    assert before.keys() == after.keys()
    return {name for name in before if not torch.equal(before[name].float(), after[name].float())}


def is_in_a_tower(name):
    return any(word in name for word in ("vision", "visual", "projector"))


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_a_multimodal_checkpoint_loads_whole_with_or_without_weights(checkpoint, model_type):
    policy = policy_in(checkpoint(model_type))
    loaded, empty = load_model(policy, "float32"), model_without_weights(policy)
    assert [type(loaded).__name__] == [type(empty).__name__] == loaded.config.architectures
    assert loaded.state_dict().keys() == empty.state_dict().keys()
    assert all(parameter.is_meta for parameter in empty.parameters())


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("model_type", MULTIMODAL | TEXT_ONLY)
def test_the_saved_model_is_the_trained_one_in_the_originals_form(
    checkpoint, tmp_path, model_type, lora
):
    original = checkpoint(model_type)
    trainer = train_and_save(original, tmp_path, lora=lora)
    assert_same_model(load_plainly(tmp_path), trainer.model)
    assert config_in(tmp_path)["architectures"] == config_in(original)["architectures"]
    for name in PROCESSOR_FILES if model_type in MULTIMODAL else ():
        assert (tmp_path / name).read_bytes() == (original / name).read_bytes()

    changed = changed_tensors(original, tmp_path)
    trainable = [name for name, p in trainer.model.named_parameters() if p.requires_grad]
    assert changed and not any(map(is_in_a_tower, [*changed, *trainable]))
    has_experts = model_type in ("gpt_oss", "qwen3_moe", "llama4")
    assert any(".experts." in name for name in changed) == has_experts
    if lora:
        check_lora(policy_in(original), trainer.spec)
        adapted = PeftModel.from_pretrained(load_plainly(original), tmp_path / "adapter")
        assert_same_model(adapted, trainer.model)


@pytest.mark.parametrize(
    ("model_type", "target", "expected"),
    [
        ("gemma4", "q_proj", "self_attn.q_proj.weight"),
        ("gpt_oss", "down_proj", "experts.down_proj"),
    ],
)
def test_named_targets_skip_towers_and_reach_experts(
    checkpoint, tmp_path, model_type, target, expected
):
    train_and_save(checkpoint(model_type), tmp_path, lora=LORA | {"target_modules": [target]})
    changed = changed_tensors(checkpoint(model_type), tmp_path)
    assert [name.endswith(expected) for name in changed] == [True, True]
    assert not any(map(is_in_a_tower, load_peft_weights(str(tmp_path / "adapter"))))


@pytest.mark.parametrize("model_type", ["llama", "gemma3"])
@pytest.mark.parametrize("lora", [LORA, ON_EMBEDDINGS], ids=["linear", "embeddings"])
def test_merging_an_adapter_leaves_a_tied_head_alone(checkpoint, tmp_path, model_type, lora):
    is_plain = model_type == "llama"
    original = (
        save_tiny(tmp_path / "m", tie_word_embeddings=True) if is_plain else checkpoint(model_type)
    )
    trainer = train_and_save(original, tmp_path, lora=lora)
    saved = load_plainly(tmp_path)
    assert_same_model(saved, trainer.model)
    assert torch.equal(saved.lm_head.weight, load_plainly(original).lm_head.weight)
    assert saved.config.tie_word_embeddings == (lora is LORA)
    adapter = PolicySpec(model=str(original), adapter=str(tmp_path / "adapter"))
    assert_same_model(load_model(Policy(adapter, {}), "float32"), trainer.model)


@pytest.mark.parametrize("model_type", ["qwen3_5", "llama4"])
def test_an_adapter_for_the_language_model_alone_fits_its_checkpoint(
    checkpoint, tmp_path, model_type
):
    original = checkpoint(model_type)
    alone = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    settings = LoraConfig(target_modules=r"model\.layers\..*\.q_proj", init_lora_weights=False)
    (adapted := get_peft_model(alone, settings)).save_pretrained(tmp_path)
    policy = Policy(PolicySpec(model=str(original), adapter=str(tmp_path)), {})
    assert_same_model(load_model(policy, "float32"), adapted)


def test_a_multimodal_config_without_its_towers_loads_as_a_language_model(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3_5"), tmp_path / "m")
    rewrite(folder, {n: t for n, t in tensors_in(folder).items() if not is_in_a_tower(n)})
    assert_same_model(load_model(policy_in(folder), "float32"), load_plainly(checkpoint("qwen3_5")))


@pytest.mark.parametrize("is_sharded", [False, True])
def test_tensors_that_transformers_skips_or_keeps_in_float32_stay(checkpoint, tmp_path, is_sharded):
    original = shutil.copytree(checkpoint("qwen3_5"), tmp_path / "m")
    decay = "model.language_model.layers.0.linear_attn.A_log"
    special = {"mtp.fc.weight": torch.randn(4, 4).bfloat16(), decay: torch.randn(2)}
    rewrite(original, tensors_in(original) | special)
    model, saved = load_model(policy_in(original), "float32"), tmp_path / "saved"
    if is_sharded:
        model.save_pretrained = partial(model.save_pretrained, max_shard_size="40KB")
    write_model(model, policy_in(original), saved, "bfloat16")
    shards = {file.name: load_file(file) for file in saved.glob("*.safetensors")}
    assert_close(
        {n: t for s in shards.values() for n, t in s.items()}, tensors_in(original), atol=0, rtol=0
    )
    assert_same_model(load_plainly(saved), model)
    if is_sharded:
        index = json.loads((saved / "model.safetensors.index.json").read_text())
        assert index["weight_map"] == {name: file for file in shards for name in shards[file]}


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
def test_an_mxfp4_checkpoint_trains_and_is_saved_unpacked(checkpoint, tmp_path, lora):
    original = save_mxfp4(tmp_path / "m")
    parse_cell = load_model(policy_in(original), "float32").model.layers[0].mlp.experts.down_proj
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    assert_close(parse_cell.abs().unique(), magnitudes * 2 ** (123 - 127))

    trainer = train_and_save(original, tmp_path, lora=lora)
    saved = load_plainly(tmp_path)
    assert_same_model(saved, trainer.model)
    assert not torch.equal(saved.model.layers[0].mlp.experts.down_proj, parse_cell)
    assert "quantization_config" not in config_in(tmp_path)
    assert tensors_in(tmp_path).keys() == tensors_in(checkpoint("gpt_oss")).keys()


@pytest.mark.parametrize("architecture", ["experts", "mamba2", "llama"])
def test_training_says_that_it_leaves_out_a_routers_loss(tmp_path, capfd, architecture):
    untrained(save_tiny(tmp_path / "model", architecture), tmp_path)
    assert ("auxiliary loss" in capfd.readouterr().err) == (architecture == "experts")


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gemma3"])
def test_a_checkpoint_restores_weights_that_have_other_names_on_the_hub(
    checkpoint, tmp_path, model_type
):
    original, halfway = checkpoint(model_type), tmp_path / "checkpoint-1"
    whole = untrained(original, tmp_path, checkpoint_minutes=0)
    whole.train()
    resumed = untrained(original, tmp_path)
    resumed.train(resume_from_checkpoint=str(halfway))
    assert_close(resumed.model.state_dict(), whole.model.state_dict())

    shutil.copy(original / "model.safetensors", halfway)
    with pytest.raises(DriftlineError, match=r"weights that the model lacks.*train from the start"):
        untrained(original, tmp_path).train(resume_from_checkpoint=str(halfway))


def test_a_snapshot_of_adapted_experts_is_a_whole_model(checkpoint, tmp_path):
    original = checkpoint("gpt_oss")
    trainer = untrained(original, tmp_path, lora=LORA)
    live = LiveModel(trainer, trainer.spec, policy_in(original), tmp_path / "snapshot")
    trainer.train()
    snapshot = live.snapshot()
    assert snapshot.spec.adapter is None
    assert_same_model(load_model(snapshot, "float32"), trainer.model)
    assert_same_model(live.module, trainer.model)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen3_5", {"rounds.count": 2, "train.lora": LORA, "train.save_dtype": "bfloat16"}),
        ("mistral3", ONE_STEP_A_ROUND | {"rounds.count": 2, "sample.sampler": "transformers"}),
    ],
)
def test_a_release_after_several_rounds_is_still_the_whole_checkpoint(
    checkpoint, workspace, model_type, settings
):
    original = checkpoint(model_type)
    release = workspace.release(None, settings | {"policy.model": str(original)}, model=True)
    assert PROCESSOR_FILES.keys() <= release.manifest.files.keys()
    kind = type(load_plainly(original))
    assert type(load_plainly(release.path)) is kind
    [loader] = re.findall(r"transformers\.(\w+)\.from_", (release.path / "README.md").read_text())
    assert type(getattr(transformers, loader).from_pretrained(release.path)) is kind
    changed = changed_tensors(original, release.path)
    assert changed and not any(map(is_in_a_tower, changed))
    dtype, config = settings.get("train.save_dtype", "float32"), config_in(release.path)
    assert {tensor.dtype for tensor in tensors_in(release.path).values()} == {getattr(torch, dtype)}
    assert config["dtype"] == config["text_config"]["dtype"] == dtype


def test_only_the_models_that_were_saved_wrongly_get_a_new_key(checkpoint, tmp_path):
    def found(folder, lora):
        return list(corrections(policy_in(folder), TrainSpec(lora=lora), Lookups(tmp_path)))

    tied = save_tiny(tmp_path / "tied", tie_word_embeddings=True)
    assert found(checkpoint("qwen3_5"), None) == ["keeps_towers"]
    assert found(tied, ON_EMBEDDINGS) == ["unties_head"]
    assert found(tied, LORA) == found(checkpoint("gpt_oss"), ON_EMBEDDINGS) == []
