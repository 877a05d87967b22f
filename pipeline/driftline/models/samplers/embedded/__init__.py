"""The embedded sampler: continuous batching on a transformers model, with no other engine."""

from pydantic import Field

from driftline.models.policy import Policy
from driftline.models.samplers import Engine, ExactSampler, Learner


class EmbeddedSampler(ExactSampler):
    concurrency: int = Field(default=64, ge=1)

    async def start(self, policy: Policy, context_limit: int) -> Engine:
        from driftline.models.loading import load_model, sampling_dtype
        from driftline.models.samplers.embedded.engine import EmbeddedEngine

        return EmbeddedEngine(load_model(policy, sampling_dtype(policy)), self.concurrency)

    async def follow(self, learner: Learner, context_limit: int, engine: Engine | None) -> Engine:
        from driftline.models.samplers.embedded.engine import EmbeddedEngine

        if not isinstance(engine, EmbeddedEngine):
            return EmbeddedEngine(learner.module, self.concurrency)
        engine.clear()
        return engine
