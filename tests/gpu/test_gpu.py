"""The GPU path against plain passes, on random models and without pydantic or a network.

Each test also has a CPU form, which keeps the test itself honest where there is no GPU.
"""

import random
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, Qwen2Config
from trl import SFTConfig

from benchmarks.subjects import padding_tokenizer
from benchmarks.trainers import WeightedNll
from driftline.training import head
from driftline.training.examples import Example, TokenRow, as_dataset
from driftline.training.model import RowModel
from driftline.training.trainers import ObjectiveTrainer

_NEEDS_ONE = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DEVICES = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, _NEEDS_ONE])]
)
SHAPE = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 300}


def new_model(device):
    torch.manual_seed(0)
    config = Qwen2Config(**SHAPE, num_attention_heads=2, num_key_value_heads=1)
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


@DEVICES
@pytest.mark.parametrize("bf16", [False, True])
def test_the_tree_and_the_chunked_head_agree_with_plain_passes(device, bf16, monkeypatch):
    for name in ("_LOGITS_PER_CHUNK", "_LOGITS_PER_CHUNK_ON_A_GPU"):
        monkeypatch.setattr(head, name, 100 * 300)
    ours, plain = RowModel.of(new_model(device), bf16), new_model(device)
    assert ours.forward.name == {"cpu": "tree", "cuda": "flex_tree"}[device]
    for rows in (rollouts(0), rollouts(1) + rollouts(2, prompt=30)):
        logprobs, turn = ours.tokens(rows)
        expected = torch.cat([plain_logprobs(plain, row) for row in rows])
        assert_close(logprobs[turn > 0], expected, atol=0.05 if bf16 else 1e-3, rtol=0)
        logprobs.sum().backward()
        expected.sum().backward()
    error = (gradient(ours.model) - gradient(plain)).norm() / gradient(plain).norm()
    assert error < (0.05 if bf16 else 2e-3)


@DEVICES
def test_mixed_precision_learns_with_a_fused_optimiser_and_float32_weights(device, tmp_path):
    row_model = RowModel.of(new_model(device), bf16=True)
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
        model=row_model.model,
        args=arguments,
        train_dataset=as_dataset([examples], tmp_path / "data.arrow"),
        processing_class=padding_tokenizer(),
    )
    trainer.train()
    first, *_, last = (entry["loss"] for entry in trainer.state.log_history if "loss" in entry)
    assert last < 0.8 * first
    assert trainer.optimizer.defaults["fused"] and trainer.model.dtype == torch.float32


def test_the_gpu_benchmarks_import_none_of_the_pipelines_other_libraries():
    hidden = ["pydantic", "polars", "duckdb", "typer", "openai", "math_verify", "matplotlib"]
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({hidden})); sys.path[:0] = {sys.path}\n"
        "import benchmarks.__main__, benchmarks.long_rows"
    )
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
