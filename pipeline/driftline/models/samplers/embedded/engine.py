"""The embedded sampler's continuous-batching loop: each step adds a token to the open requests."""

import asyncio
import math
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch

from driftline.core.errors import DriftlineError
from driftline.models.cpu import pack_weights, speed_up_linear_layers
from driftline.models.samplers.base import Completion, Engine, Request
from driftline.models.samplers.embedded.decoders import choose_decoder
from driftline.models.samplers.embedded.drawing import draw, top_logprobs


@dataclass
class _Reply:
    request: Request
    done: asyncio.Future[Completion]
    ids: list[int]
    """The prompt, and what has been sampled so far."""
    rng: random.Random
    logprobs: list[float] = field(default_factory=list)
    alternatives: list[dict[int, float]] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        at_cap = len(self.logprobs) == self.request.max_tokens
        return at_cap or self.ids[-1] in self.request.stop_ids


class EmbeddedEngine(Engine):
    """Requests join and leave between steps. The model runs on a thread of its own."""

    def __init__(self, model: Any, concurrency: int) -> None:
        self.concurrency = concurrency
        self._model, self._thread = model, ThreadPoolExecutor(1)
        speed_up_linear_layers(model)
        pack_weights(model)
        self._decoder = self._thread.submit(choose_decoder, model, concurrency).result()
        self._open: dict[str, _Reply] = {}
        self._loop: asyncio.Task[None] | None = None

    async def generate(self, request: Request) -> Completion:
        done: asyncio.Future[Completion] = asyncio.get_running_loop().create_future()
        reply = _Reply(request, done, list(request.prompt_ids), random.Random(request.seed))
        self._open[request.trajectory_id] = reply
        if self._loop is None or self._loop.done():
            self._loop = asyncio.create_task(self._run())
        return await done

    def forget(self, trajectory_id: str) -> None:
        self._thread.submit(self._decoder.forget, trajectory_id)

    def clear(self) -> None:
        """Refreshes the packed weights and empties the cache. Call it after the weights change."""
        pack_weights(self._model)
        self._thread.submit(self._decoder.clear)

    async def close(self) -> None:
        if self._loop is not None:
            self._loop.cancel()
        self._thread.shutdown()

    async def _run(self) -> None:
        try:
            while replies := {n: r for n, r in self._open.items() if not r.done.cancelled()}:
                for name in await asyncio.wrap_future(self._thread.submit(self._step, replies)):
                    reply = self._open.pop(name)
                    sampled = reply.ids[len(reply.request.prompt_ids) :]
                    completion = Completion(sampled, reply.logprobs, reply.alternatives)
                    if not reply.done.cancelled():
                        reply.done.set_result(completion)
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError):
                error = DriftlineError(
                    "Sampling ran out of memory. Lower sample.sampler.concurrency."
                )
            for reply in self._open.values():
                if not reply.done.cancelled():
                    reply.done.set_exception(error)
        self._open.clear()

    @torch.inference_mode()
    def _step(self, replies: dict[str, _Reply]) -> list[str]:
        """Samples a token for each reply that the decoder runs. Returns the finished replies."""
        names, logits = self._decoder.step({name: reply.ids for name, reply in replies.items()})
        served = [replies[name] for name in names]
        tokens, logprobs = draw(
            logits,
            [reply.request.distribution for reply in served],
            [reply.rng.random() for reply in served],
        )
        if any(map(math.isnan, logprobs)):
            raise DriftlineError(
                "The model's logits are not finite. Check its weights, or set policy.dtype=float32."
            )
        for row, (reply, token, logprob) in enumerate(zip(served, tokens, logprobs, strict=True)):
            if count := reply.request.alternatives:
                reply.alternatives.append(top_logprobs(logits[row], count))
            reply.ids.append(token)
            reply.logprobs.append(logprob)
        return [name for name in names if replies[name].finished]
