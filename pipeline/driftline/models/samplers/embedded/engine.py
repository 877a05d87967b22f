"""The embedded sampler's continuous-batching loop: each step adds a token to the open requests."""

import asyncio
import math
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from driftline.core.errors import DriftlineError
from driftline.models.cpu import pack_weights, speed_up_linear_layers
from driftline.models.samplers import Completion, Distribution, Engine, Request
from driftline.models.samplers.embedded.decoders import choose_decoder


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
        distributions = [reply.request.distribution for reply in served]
        tokens, logprobs = draw(logits, distributions, [reply.rng.random() for reply in served])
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


def draw(
    logits: Tensor, distributions: Sequence[Distribution], uniforms: Sequence[float]
) -> tuple[list[int], list[float]]:
    """A token for each row of `logits`, and its log-probability at temperature 1.

    Each row has its own random number, so batching changes nothing.
    """
    logprobs = logits.float().log_softmax(-1)
    points = torch.tensor(uniforms, device=logits.device)
    tokens = torch.empty(len(logits), dtype=torch.long, device=logits.device)
    for distribution in set(distributions):
        rows = [row for row, used in enumerate(distributions) if used == distribution]
        chosen = slice(None) if len(rows) == len(logits) else rows
        tokens[chosen] = _draw_rows(logprobs[chosen], distribution, points[chosen])
    return tokens.tolist(), logprobs.gather(1, tokens[:, None])[:, 0].tolist()


def top_logprobs(logits: Tensor, count: int) -> dict[int, float]:
    """The log-probabilities of one row's likeliest tokens, by id."""
    top = logits.float().log_softmax(-1).topk(min(count, len(logits)))
    return dict(zip(top.indices.tolist(), top.values.tolist(), strict=True))


def _draw_rows(logprobs: Tensor, distribution: Distribution, points: Tensor) -> Tensor:
    if distribution.temperature == 0:
        return logprobs.argmax(-1)
    mass = (logprobs / distribution.temperature).softmax(-1)
    cumulative = _truncate(mass, distribution).cumsum(-1)
    # A point in (0, total] cannot land on a token without mass.
    points = (1 - points).clamp(min=1e-9)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, points)[:, 0].clamp(max=logprobs.shape[1] - 1)


def _truncate(mass: Tensor, distribution: Distribution) -> Tensor:
    """Zeroes the excluded tokens, in vLLM's order: min-p, top-k, top-p."""
    if distribution.min_p:
        mass = mass * (mass >= distribution.min_p * mass.amax(-1, keepdim=True))
    if 0 < distribution.top_k < mass.shape[1]:
        mass = mass * (mass >= mass.topk(distribution.top_k).values[:, -1:])
    if distribution.top_p < 1:
        ordered, order = mass.sort(descending=True)
        before = ordered.cumsum(-1) - ordered
        ordered = ordered * (before < distribution.top_p * mass.sum(-1, keepdim=True))
        mass = mass.scatter(1, order, ordered)
    return mass
