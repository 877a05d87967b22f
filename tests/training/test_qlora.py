"""Training an adapter on 4-bit weights."""

import math

import pytest
import torch
from safetensors.torch import load_file

from driftline import BadInputError
from support.training import logged

LORA = {"train.method": "mdpo", "train.lora.rank": 4, "train.max_steps": 3}
QLORA = LORA | {"train.lora.quantize": "4bit"}


def test_the_reference_is_quantised_too_and_the_saved_model_is_not(workspace, model_folder):
    references = [workspace.run("reference", settings) for settings in (LORA, QLORA)]
    whole, small = (one.read("reference_logprobs")["logprobs"].to_pylist() for one in references)
    assert whole != small

    trained = workspace.run("train", QLORA)
    losses = logged(trained, "loss")
    assert losses[1] == pytest.approx(math.log(2), abs=1e-4) and losses[3] != losses[1]
    start, saved = (load_file(f / "model.safetensors") for f in (model_folder, trained.path))
    name = "model.layers.0.mlp.up_proj.weight"
    assert torch.linalg.matrix_rank(saved[name] - start[name], atol=1e-5) == 4


def test_sharding_quantised_weights_is_refused(workspace):
    with pytest.raises(BadInputError, match="cannot shard 4-bit"):
        workspace.check(QLORA | {"train.launch.strategy": "fsdp"})
