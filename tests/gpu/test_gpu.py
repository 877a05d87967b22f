"""The GPU path against plain passes, on random models and without pydantic or a network.

Each test also has a CPU form, which keeps the test itself honest where there is no GPU.
"""

import random
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM
from trl import SFTConfig

from benchmarks.subjects import padding_tokenizer
from benchmarks.trainers import WeightedNll
from driftline.training import head
from driftline.training.examples import Example, TokenRow, as_dataset
from driftline.training.lora import quantise, with_adapter
from driftline.training.model import RowModel, reference_logprobs
from driftline.training.trainers import ObjectiveTrainer

_NEEDS_ONE = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DEVICES = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, _NEEDS_ONE])]
)
SHAPE = {"hidden_size": 192, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 300}


FAMILIES = {
    "qwen2": {},
    "gemma2": {"sliding_window": 70, "attn_logit_softcapping": 2.0, "attn_implementation": "eager"},
    "gpt_oss": {"sliding_window": 70, "num_local_experts": 2, "num_experts_per_tok": 2},
}
"""Full attention, windows with a soft cap, and windows with sinks."""


def new_model(device, family="qwen2"):
    torch.manual_seed(0)
    heads = {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 64}
    config = AutoConfig.for_model(family, **SHAPE, **heads, **FAMILIES[family])
    return AutoModelForCausalLM.from_config(config).to(device)


def rollouts(seed, prompt=200):
    """Trees of several blocks, and of another size for each seed."""
    draw = random.Random(seed)
    shared = draw.choices(range(300), k=prompt)
    replies = [draw.choices(range(300), k=draw.randint(5, 150)) for _ in range(4)]
    return [
        TokenRow(ids=[shared + r], turn=[[0] * prompt + [1] * len(r)], reference=[])
        for r in replies
    ]


def plain_logprobs(model, row):
    ids = torch.tensor(row["ids"], device=model.device)
    logprobs = model(input_ids=ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
    return logprobs[-sum(row["turn"][0]) :, 0]


def gradient(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


def gradient_error(ours, plain):
    return (gradient(ours) - gradient(plain)).norm() / gradient(plain).norm()


@DEVICES
@pytest.mark.parametrize(("family", "bf16"), [("qwen2", False), *((f, True) for f in FAMILIES)])
def test_the_tree_and_the_chunked_head_agree_with_plain_passes(device, family, bf16, monkeypatch):
    for name in ("_LOGITS_PER_CHUNK", "_LOGITS_PER_CHUNK_ON_A_GPU"):
        monkeypatch.setattr(head, name, 100 * 300)
    ours, plain = RowModel.of(new_model(device, family), bf16), new_model(device, family)
    assert ours.forward.name == {"cpu": "tree", "cuda": "flex_tree"}[device]
    for rows in (rollouts(0), rollouts(1) + rollouts(2, prompt=30)):
        logprobs, turn = ours.tokens(rows)
        expected = torch.cat([plain_logprobs(plain, row) for row in rows])
        assert_close(logprobs[turn > 0], expected, atol=0.05 if bf16 else 1e-3, rtol=0)
        logprobs.sum().backward()
        expected.sum().backward()
    assert gradient_error(ours.model, plain) < (0.05 if bf16 else 2e-3)


@DEVICES
@pytest.mark.parametrize("recompute", [False, True])
def test_a_walk_over_trunks_gives_the_gradient_of_plain_passes(device, recompute):
    ours, plain = RowModel.of(new_model(device), bf16=True, budget=300), new_model(device)
    if recompute:
        model = ours.model.train()  # transformers renamed the method
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    rows = rollouts(0, prompt=500) + rollouts(1, prompt=300)
    branches = ours.split([[row] for row in rows])
    assert sum(len(branch.new_trunks) for branch in branches) == 2
    with ours.sharing_casts():
        for branch, trunk in ours.walk(branches):
            ours.tokens([rows[i] for i in branch.units], trunk)[0].sum().backward()
    for row in rows:
        plain_logprobs(plain, row).sum().backward()
    assert gradient_error(ours.model, plain) < 0.05
    expected = [plain_logprobs(plain, row).tolist() for row in rows]
    for found, values in zip(reference_logprobs(ours, rows, by_token=True), expected, strict=True):
        assert found == pytest.approx(values, abs=0.05)


@DEVICES
@pytest.mark.parametrize("qlora", [False, True])
def test_mixed_precision_learns_with_a_fused_optimiser_and_float32_weights(device, qlora, tmp_path):
    trained = model = new_model(device)
    if qlora:
        pytest.importorskip("bitsandbytes")
        quantise(model.bfloat16(), device)
        trained = with_adapter(
            model, SimpleNamespace(rank=32, alpha=64, target_modules="all-linear")
        )
    row_model = RowModel.of(model, bf16=True)
    assert row_model.forward.name == {"cpu": "tree", "cuda": "flex_tree"}[device]
    examples = [Example(rows=[row], share=1, weight=1) for row in rollouts(0, prompt=20)]
    arguments = SFTConfig(
        str(tmp_path),
        max_steps=20,
        learning_rate=3e-3,
        logging_steps=1,
        bf16=True,
        use_cpu=device == "cpu",
        report_to="none",
        save_strategy="no",
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        dataset_kwargs={"skip_prepare_dataset": True},
    )
    arguments._n_gpu = min(1, arguments.n_gpu)
    trainer = ObjectiveTrainer(
        WeightedNll(),
        row_model,
        model=trained,
        args=arguments,
        train_dataset=as_dataset([examples], tmp_path / "data.arrow"),
        processing_class=padding_tokenizer(),
    )
    trainer.train()
    first, *_, last = (entry["loss"] for entry in trainer.state.log_history if "loss" in entry)
    assert last < (0.95 if qlora else 0.8) * first
    assert trainer.optimizer.defaults["fused"]
    assert {w.dtype for w in model.parameters() if w.requires_grad} == {torch.float32}
    assert (model.model.layers[0].mlp.up_proj.weight.dtype == torch.uint8) == qlora


def test_the_gpu_benchmarks_import_none_of_the_pipelines_other_libraries():
    hidden = [
        "pydantic",
        "pydantic_core",
        "polars",
        "duckdb",
        "typer",
        "openai",
        "math_verify",
        "matplotlib",
    ]
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({hidden})); sys.path[:0] = {sys.path}\n"
        "import benchmarks.__main__, benchmarks.long_rows, benchmarks.training_memory"
    )
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
