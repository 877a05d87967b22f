"""The default sampler: vLLM where there is a GPU, and transformers elsewhere."""

from pydantic import Field

from driftline.models.policy import Policy
from driftline.models.samplers import Engine, ExactSampler, Learner, Sampler
from driftline.models.samplers.embedded import EmbeddedSampler
from driftline.models.samplers.vllm import VllmSampler


class AutoSampler(ExactSampler):
    concurrency: int | None = Field(default=None, ge=1)

    @property
    def most_in_flight(self) -> int:
        return self._chosen().most_in_flight

    def with_gpu_share(self, share: float) -> Sampler:
        return self._chosen().with_gpu_share(share)

    def check(self, policy: Policy) -> None:
        self._chosen().check(policy)

    async def start(self, policy: Policy, context_limit: int) -> Engine:
        return await self._chosen().start(policy, context_limit)

    async def follow(self, learner: Learner, context_limit: int, engine: Engine | None) -> Engine:
        return await self._chosen().follow(learner, context_limit, engine)

    def _chosen(self) -> Sampler:
        import torch

        kind = VllmSampler if torch.cuda.device_count() else EmbeddedSampler
        return kind(concurrency=self.concurrency) if self.concurrency else kind()
