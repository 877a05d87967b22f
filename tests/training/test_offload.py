"""Between rounds, the trainer gives up its memory and gets exactly the same state back."""

from typing import Annotated

import pytest
import torch
from torch.testing import assert_close

from driftline import Sampler
from driftline.core.spec import RUNTIME
from driftline.models.samplers.embedded import EmbeddedSampler
from driftline.training.offload import Offload
from support.checkpoints import tensors_in
from support.on_policy import ONE_STEP_A_ROUND

SEEN = []


class Offloading(Sampler):
    """Follows the trainer as the vLLM sampler does."""

    offloads: Annotated[bool, RUNTIME]

    async def start(self, policy, context_limit):
        return await EmbeddedSampler().start(policy, context_limit)

    async def follow(self, learner, context_limit, engine):
        policy = learner.snapshot()
        if self.offloads:
            learner.offload()
            states = learner._trainer.optimizer.state.values()
            moments = [state["exp_avg"] for state in states]
            SEEN.append([moment.untyped_storage().nbytes() for moment in moments])
        return await self.start(policy, context_limit)


def test_tensors_keep_their_identity_views_and_gradient_hooks():
    weight = torch.nn.Parameter(torch.arange(6.0).bfloat16())
    view, borrowed, calls = weight.data[2:], torch.from_numpy(torch.ones(2).numpy()), []
    accumulator = weight.view_as(weight).grad_fn.next_functions[0][0]  # where DDP hooks in
    accumulator.register_hook(lambda *_: calls.append(1))
    offload = Offload()
    offload.move_out([weight, view, borrowed])
    assert (weight.untyped_storage().nbytes(), borrowed.tolist()) == (0, [1, 1])
    offload.restore()
    weight.sum().backward()
    assert (view.tolist(), calls) == ([2, 3, 4, 5], [1])


@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["full", "lora"])
def test_training_that_is_offloaded_gives_the_same_model(workspace, lora):
    def trained(offloads):
        workspace.store = workspace.folder / f"store-{offloads}"
        sampler = {"kind": f"{__name__}:Offloading", "offloads": offloads}
        settings = {"sample.sampler": sampler, "train.lora": lora, "sample.per_task": 8}
        return tensors_in(workspace.run("train", ONE_STEP_A_ROUND | settings).path)

    assert_close(trained(True), trained(False), atol=0, rtol=0)
    assert set(SEEN[-1]) == {0}
