"""What training saves loads wherever the original did."""

import pytest

from driftline.models.loading import load_model, model_without_weights
from support.checkpoints import MULTIMODAL, save_checkpoint
from support.training import policy_in


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_a_multimodal_checkpoint_loads_whole_with_or_without_weights(tmp_path, model_type):
    policy = policy_in(save_checkpoint(tmp_path, model_type))
    loaded, empty = load_model(policy, "float32"), model_without_weights(policy)
    assert [type(loaded).__name__] == [type(empty).__name__] == loaded.config.architectures
    assert loaded.state_dict().keys() == empty.state_dict().keys()
    assert all(parameter.is_meta for parameter in empty.parameters())
