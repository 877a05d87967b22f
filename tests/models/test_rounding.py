"""A small update survives 16 bits, wherever float32 weights are saved or served in them."""

from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from driftline.models.loading import load_model
from driftline.models.policy import Policy, PolicySpec
from driftline.models.rounding import round_stochastically
from driftline.models.saving import write_model, write_rounded_copy
from driftline.training.compatibility import rounding_as_in
from support.checkpoints import save_checkpoint, tensors_in
from support.models import tiny_model, tiny_tokenizer
from support.training import logged, policy_in

SIZE = {"hidden_size": 128, "intermediate_size": 512, "head_dim": 32, "initializer_range": 0.05}
PAIRS, GAP = 16, 0.02


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("share", [-0.3, -0.01, 0.01, 0.3, 0.8])
def test_a_value_goes_to_a_neighbour_and_is_right_on_average(dtype, share):
    step = torch.finfo(dtype).eps
    exact = torch.tensor([[1.5], [-1.5]]).expand(2, 100_000) + share * step
    rounded = round_stochastically(exact, dtype, seed=0)
    assert rounded.dtype == dtype and (rounded - exact).abs().max() < step
    assert_close(rounded.double().mean(1), exact[:, 0].double(), atol=0.005 * step, rtol=0)
    assert torch.equal(rounded, round_stochastically(exact, dtype, seed=0))
    assert not torch.equal(rounded, round_stochastically(exact, dtype, seed=1))


def test_values_that_fit_are_kept():
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    rounded = round_stochastically(every.float(), torch.bfloat16, seed=0)
    assert_close(rounded, every, atol=0, rtol=0, equal_nan=True)


class Preferences:
    """Pairs of next tokens, each of which a bfloat16 model ranks wrongly by a narrow gap."""

    def __init__(self, folder):
        tiny_model(**SIZE).bfloat16().save_pretrained(folder / "base")
        tiny_tokenizer().save_pretrained(folder / "base")
        self.folder, self.base = folder, policy_in(folder / "base")
        self.prompts = torch.randint(256, (PAIRS, 6))
        with torch.no_grad():
            logits = self.logits(load_model(self.base, "float32"))
        gaps = logits[:, None, :] - logits[:, :, None]
        best = (gaps - GAP).abs().flatten(1).argmin(1)
        self.chosen, self.rejected = torch.unravel_index(best, gaps.shape[1:])

    def logits(self, model):
        return model(input_ids=self.prompts).logits[:, -1]

    def margins(self, model):
        logits = self.logits(model.float())
        return logits[range(PAIRS), self.chosen] - logits[range(PAIRS), self.rejected]

    def accuracy(self, model):
        return (self.margins(model) > 0).float().mean().item()

    def train(self, model, learning_rate):
        """Until every pair is ranked rightly."""
        optimiser = torch.optim.Adam(model.parameters(), learning_rate)
        for _ in range(100):
            if (margins := self.margins(model)).min() > GAP / 2:
                return model
            (GAP - margins).relu().sum().backward()
            optimiser.step()
            optimiser.zero_grad()
        pytest.fail("the pairs were not learned")


@pytest.fixture(scope="module")
def preferences(tmp_path_factory):
    preferences = Preferences(tmp_path_factory.mktemp("preferences"))
    trained = preferences.train(load_model(preferences.base, "float32"), 4e-7)
    write_model(trained, preferences.base, preferences.folder / "trained", "float32")
    tiny_tokenizer().save_pretrained(preferences.folder / "trained")
    return preferences


def test_a_model_that_ranks_its_pairs_rightly_still_does_in_bfloat16(preferences, tmp_path):
    trained = policy_in(preferences.folder / "trained")
    assert preferences.accuracy(load_model(preferences.base, "float32")) == 0
    assert preferences.accuracy(load_model(trained, "float32")) == 1
    nearest = AutoModelForCausalLM.from_pretrained(trained.spec.model, dtype=torch.bfloat16)
    assert preferences.accuracy(nearest) < 0.2

    write_model(load_model(trained, "float32"), preferences.base, tmp_path, "bfloat16")
    saved = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert saved.dtype == torch.bfloat16
    assert preferences.accuracy(saved) == 1


def test_both_engines_are_served_the_weights_that_would_be_saved(preferences, tmp_path):
    trained = policy_in(preferences.folder / "trained")
    write_model(load_model(trained, "float32"), preferences.base, tmp_path / "saved", "bfloat16")
    write_rounded_copy(trained, tmp_path / "for-vllm", "bfloat16")
    assert AutoTokenizer.from_pretrained(tmp_path / "for-vllm").chat_template
    for served in (load_model(trained, "bfloat16").state_dict(), tensors_in(tmp_path / "for-vllm")):
        assert_close(dict(served), tensors_in(tmp_path / "saved"), atol=0, rtol=0)


def test_a_merged_adapter_keeps_its_ranking_in_bfloat16(preferences, tmp_path):
    torch.manual_seed(0)
    settings = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    adapted = get_peft_model(load_model(preferences.base, "float32"), settings)
    preferences.train(adapted, 4e-6).save_pretrained(tmp_path)
    policy = Policy(PolicySpec(model=preferences.base.spec.model, adapter=str(tmp_path)), {})
    assert preferences.accuracy(load_model(policy, "bfloat16")) == 1
    assert (
        preferences.accuracy(load_model(replace(policy, rounds_to_nearest=True), "bfloat16")) < 0.5
    )


@pytest.mark.parametrize("model_type", ["gemma4", "qwen3_5", "gpt_oss"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_rounded_model_has_the_dtypes_that_transformers_gives_it(tmp_path, model_type, dtype):
    original = policy_in(save_checkpoint(tmp_path / "original", model_type))
    write_model(load_model(original, "float32"), original, tmp_path / "exact", "float32")
    ours, theirs = load_model(policy_in(tmp_path / "exact"), dtype), load_model(original, dtype)
    assert_close(ours.state_dict(), theirs.state_dict())
    with torch.no_grad():
        ids = torch.arange(40, 60)[None]
        assert_close(ours(input_ids=ids).logits, theirs(input_ids=ids).logits, atol=0.1, rtol=0)


def test_training_rounds_frozen_weights_as_its_reference_did(workspace):
    settings = {"method": "mdpo", "lora": {"rank": 4}, "precision": "bfloat16", "max_steps": 1}
    overrides = {f"train.{name}": value for name, value in settings.items()}
    trained = workspace.run("train", overrides)
    assert abs(logged(trained, "rewards/chosen")[1]) < 2e-3

    project = workspace.project(overrides)
    reference = project.artifacts("reference")[-1]
    assert not rounding_as_in([reference], project.policy).rounds_to_nearest
    del reference.manifest.details["rounding"]  # as the first release stored it
    old = load_model(rounding_as_in([reference], project.policy), "bfloat16")
    assert torch.equal(old.lm_head.weight, tiny_model().lm_head.weight.bfloat16())
