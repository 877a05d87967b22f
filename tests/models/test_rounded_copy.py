"""The stochastically rounded weights that vLLM is given."""

import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.testing import assert_close

from driftline.models.loading import load_model
from driftline.models.samplers.rounded_copy import RoundedCopy
from driftline.models.samplers.vllm import _rounded_copy
from support.checkpoints import tensors_in
from support.training import policy_in


@pytest.fixture(autouse=True)
def _own_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def test_replicas_that_start_together_share_one_copy(model_folder, tmp_path):
    policy = policy_in(model_folder)
    with ThreadPoolExecutor(3) as threads:
        first, *others = threads.map(RoundedCopy, [policy] * 3, ["bfloat16"] * 3)
    assert (first.path / "model.safetensors").stat().st_nlink == 3
    in_float16 = RoundedCopy(policy, "float16")
    assert (in_float16.path / "model.safetensors").stat().st_nlink == 1

    first.delete_weights()
    assert (first.path / "config.json").exists()
    expected = dict(load_model(policy, "bfloat16").state_dict())
    assert_close(tensors_in(others[0].path), expected, atol=0, rtol=0)
    for copy in others:
        copy.delete_weights()
    late = RoundedCopy(policy, "bfloat16")
    assert_close(tensors_in(late.path), expected, atol=0, rtol=0)
    for copy in (first, *others, in_float16, late):
        copy.delete()
    assert not list(tmp_path.glob("driftline-rounded-*"))


@pytest.mark.parametrize(
    ("arguments", "is_rounded"),
    [
        ({"load_format": "fastsafetensors"}, True),
        ({"load_format": "sharded_state"}, False),
        ({"model_weights": "elsewhere"}, False),
    ],
)
def test_any_loader_that_can_read_the_copy_gets_it(model_folder, arguments, is_rounded):
    copy = _rounded_copy(policy_in(model_folder), {"dtype": "bfloat16"} | arguments)
    assert bool(copy) == is_rounded
    if copy:
        copy.delete()
