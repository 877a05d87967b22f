"""The default sampler: vLLM where there is a GPU, and transformers elsewhere."""

from driftline.models.policy import Policy
from driftline.samplers.base import Engine, ExactSampler, Learner, Sampler
from driftline.samplers.embedded import EmbeddedSampler
from driftline.samplers.vllm import VllmSampler


class AutoSampler(ExactSampler):
    def check(self, policy: Policy) -> None:
        _choose().check(policy)

    async def start(self, policy: Policy, context_limit: int) -> Engine:
        return await _choose().start(policy, context_limit)

    async def follow(self, learner: Learner, context_limit: int, engine: Engine | None) -> Engine:
        return await _choose().follow(learner, context_limit, engine)


def _choose() -> Sampler:
    import torch

    return VllmSampler() if torch.cuda.device_count() else EmbeddedSampler()
