"""Samplers: token ids in, token ids out. A `Sampler` holds settings and starts an `Engine`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Protocol

from pydantic import Field, SerializeAsAny

from driftline.core.errors import DriftlineError
from driftline.core.plugins import Plugin, by_kind
from driftline.core.spec import Spec
from driftline.models.policy import Policy


class Distribution(Spec):
    """How the next token is drawn. Temperature 0 is greedy; a `top_k` of 0 is no limit."""

    temperature: float = Field(default=1.0, ge=0, le=2)
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: int = Field(default=0, ge=0)
    min_p: float = Field(default=0.0, ge=0, le=1)

    def options(self) -> dict[str, Any]:
        """All sampling options by vLLM's names, since a server fills any gap from its config."""
        chosen = self.model_dump(include=set(Distribution.model_fields))
        neutral = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
        return chosen | neutral | {"min_tokens": 0, "ignore_eos": False, "watermarking": False}


@dataclass(frozen=True)
class Request:
    trajectory_id: str
    prompt_ids: list[int]
    max_tokens: int
    stop_ids: tuple[int, ...]
    seed: int
    distribution: Distribution
    alternatives: int = 0
    """How many top log-probabilities to return at each step, for a judge."""


@dataclass(frozen=True)
class Completion:
    """The sampled ids, with the stop token last if one was drawn.

    `logprobs` are the model's own, before temperature and truncation.
    """

    token_ids: list[int]
    logprobs: list[float]
    alternatives: list[dict[int, float]] = field(default_factory=list)
    """For each step, log-probabilities by token id. An engine may leave them out."""

    def has_stopped(self, request: Request) -> bool:
        """Whether the reply ends on a stop token. Goes by the ids, not a finish reason."""
        ids = self.token_ids
        if 0 < len(ids) == len(self.logprobs) <= request.max_tokens:
            if ids[-1] in request.stop_ids:
                return True
            if len(ids) == request.max_tokens:
                return False
        raise DriftlineError(
            f"The sampler returned {len(ids)} tokens and {len(self.logprobs)} log-probabilities "
            f"for {request.trajectory_id}. A reply must end on one of the stop ids "
            f"{request.stop_ids} or at its cap of {request.max_tokens}. Check that the sampler "
            "runs the policy's model and sets no limit of its own."
        )


class Engine(ABC):
    """A running sampler. Many calls to `generate` are in flight at once."""

    concurrency: int = 64
    """How many trajectories to advance at a time."""
    context_limit: int | None = None
    """The engine's own context length, if it is shorter than the model's."""

    @abstractmethod
    async def generate(self, request: Request) -> Completion: ...

    def forget(self, trajectory_id: str) -> None:  # noqa: B027
        """Called when a trajectory has ended, so that the engine can free its cache."""

    async def free_gpu(self) -> None:  # noqa: B027
        """Called when on-policy training needs the GPU. The sampler's `follow` wakes it again."""

    async def close(self) -> None:  # noqa: B027
        """Frees the engine's memory, processes and connections."""


def context_on(engine: Engine, models_limit: int) -> int:
    """How many tokens a dialogue may have on this engine."""
    return min(models_limit, engine.context_limit or models_limit)


class Learner(Protocol):
    """A model that is being trained."""

    module: Any
    """A transformers model that shares the weights being trained."""

    def snapshot(self) -> Policy:
        """Saves the current weights, and deletes the previous snapshot."""

    def offload(self) -> None:
        """Frees the trainer's GPU memory. Nothing may read `module` until `restore`."""

    def restore(self) -> None:
        """Undoes `offload`, if that was called."""


class Sampler(Plugin):
    loads_weights: ClassVar[bool] = True
    """False if the weights are loaded elsewhere, so that a trained model cannot be sampled."""

    @property
    def gpus_per_replica(self) -> int:
        return int(self.loads_weights)

    @property
    def most_in_flight(self) -> int:
        """The `concurrency` to expect of the engine, before it has started."""
        return getattr(self, "concurrency", None) or Engine.concurrency

    @property
    def gpu_share(self) -> float | None:
        """The share of a GPU's memory that the recipe sets for the engine, if any."""
        return None

    @property
    def frees_gpu_to_train(self) -> bool:
        """Whether the engine and an on-policy trainer use the same memory in turn."""
        return True

    def with_gpu_share(self, share: float) -> "Sampler":
        """A sampler whose engine keeps to this share, if it is one that reserves memory."""
        return self

    def check(self, policy: Policy) -> None:
        """Raises BadInputError if `start` is bound to fail. Loads no weights."""

    @abstractmethod
    async def start(self, policy: Policy, context_limit: int) -> Engine: ...

    async def follow(self, learner: Learner, context_limit: int, engine: Engine | None) -> Engine:
        """An engine with the learner's current weights. `engine` is the last one returned."""
        if engine:
            await engine.close()
        return await self.start(learner.snapshot(), context_limit)


class ExactSampler(Sampler):
    """Samples the policy's exact distribution. All such samplers reuse one another's work."""

    def identity(self) -> dict[str, Any]:
        return {}


BUILT_IN = {
    "auto": "driftline.models.samplers.auto:AutoSampler",
    "vllm": "driftline.models.samplers.vllm:VllmSampler",
    "server": "driftline.models.samplers.server:ServerSampler",
    "transformers": "driftline.models.samplers.embedded:EmbeddedSampler",
    "chat": "driftline.models.samplers.teacher:ChatSampler",
}

AnySampler = Annotated[SerializeAsAny[Sampler], by_kind(Sampler, BUILT_IN)]
