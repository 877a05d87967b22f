"""Samples with vLLM in this process. Requests stream in, with no barrier between turns."""

import json
import math
import uuid
from pathlib import Path
from typing import Any, Self

from pydantic import Field, JsonValue, field_validator

from driftline.core.errors import BadInputError, DriftlineError, one_line, require_extra
from driftline.models.chat import NO_LIMIT
from driftline.models.policy import Policy
from driftline.models.samplers import Completion, Engine, ExactSampler, Learner, Request
from driftline.models.samplers.rounded_copy import RoundedCopy

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_HASHED_ARGS = (
    *("quantization", "kv_cache_dtype", "hf_overrides", "load_format", "model_weights"),
    *("logits_processors", "logprobs_mode", "override_generation_config"),
)
_READS_SAFETENSORS = (
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer"),
)
"""The values of `load_format` that can load a rounded copy."""
_SET_ELSEWHERE = {
    "model": "policy.model",
    "revision": "policy.revision",
    "dtype": "policy.dtype",
    "max_model_len": "policy.max_context",
    "trust_remote_code": "policy.trust_remote_code",
    "tensor_parallel_size": "the sampler's own tensor_parallel_size",
}


class VllmSampler(ExactSampler):
    tensor_parallel_size: int = Field(default=1, ge=1)
    concurrency: int = Field(default=1024, ge=1)
    engine_args: dict[str, JsonValue] = {}

    @field_validator("engine_args")
    @classmethod
    def _check_engine_args(cls, given: dict[str, JsonValue]) -> dict[str, JsonValue]:
        for name in given.keys() & _SET_ELSEWHERE:
            raise ValueError(f"set {_SET_ELSEWHERE[name]} instead of {name}")
        share = given.get("gpu_memory_utilization", 1)
        if not (isinstance(share, int | float) and 0 < share <= 1):
            raise ValueError(f"gpu_memory_utilization is a share such as 0.5, not {share!r}")
        return given

    def identity(self) -> dict[str, Any]:
        return {k: v for k, v in self.engine_args.items() if k in _HASHED_ARGS}

    @property
    def gpus_per_replica(self) -> int:
        others = (self.engine_args.get(f"{way}_parallel_size", 1) for way in ("pipeline", "data"))
        return self.tensor_parallel_size * math.prod(n for n in others if isinstance(n, int))

    @property
    def gpu_share(self) -> float | None:
        share = self.engine_args.get("gpu_memory_utilization")
        return share if isinstance(share, int | float) else None

    @property
    def frees_gpu_to_train(self) -> bool:
        return bool(self.engine_args.get("enable_sleep_mode", True))

    def with_gpu_share(self, share: float) -> Self:
        return self._with_default_args(gpu_memory_utilization=share)

    def _with_default_args(self, **defaults: JsonValue) -> Self:
        return self.model_copy(update={"engine_args": defaults | self.engine_args})

    def check(self, policy: Policy) -> None:
        otherwise = (
            "in a clone with `make install GPU=1`. The slower embedded sampler needs nothing: "
            "--set sample.sampler=transformers"
        )
        require_extra("vllm", "vllm", "The vllm sampler", otherwise)

    async def start(self, policy: Policy, context_limit: int) -> Engine:
        from vllm import AsyncEngineArgs
        from vllm.platforms import current_platform as platform
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.async_llm import AsyncLLM

        arguments = self.arguments(policy, context_limit)
        if policy.spec.adapter and arguments["dtype"] == "float32" and platform.is_cuda_alike():
            raise BadInputError(
                "On a GPU, vLLM runs a LoRA adapter only in half precision. Set policy.dtype to "
                "bfloat16 (or float16, on a card without it), or sample.sampler=transformers."
            )
        rounded = _rounded_copy(policy, arguments)
        if rounded:
            arguments |= {"model": str(rounded.path), "revision": None}
        try:
            # With this context, vLLM sizes its batches for offline work on the GPU at hand.
            offline = UsageContext.LLM_CLASS
            llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments), usage_context=offline)
            return VllmEngine(llm, policy, self.concurrency, rounded)
        except Exception as error:
            raise DriftlineError(
                f"vLLM did not start ({one_line(error)}). Its log above has the cause; check the "
                "sampler's engine_args and tensor_parallel_size, and policy.max_context."
            ) from error
        finally:
            if rounded:
                rounded.delete_weights()

    async def follow(self, learner: Learner, context_limit: int, engine: Engine | None) -> Engine:
        from vllm.platforms import current_platform as platform

        policy = learner.snapshot()
        if self.frees_gpu_to_train:
            learner.offload()
        if isinstance(engine, VllmEngine):
            await engine.switch_to(policy)
            return engine
        sampler = self._with_default_args(enable_sleep_mode=platform.is_sleep_mode_available())
        return await sampler.start(policy, context_limit)

    def arguments(self, policy: Policy, context_limit: int) -> dict[str, Any]:
        arguments = {
            "model": policy.spec.model,
            "revision": policy.spec.revision,
            "tokenizer_revision": policy.spec.revision,
            "trust_remote_code": policy.spec.trust_remote_code,
            "dtype": _best_dtype() if policy.spec.dtype == "auto" else policy.spec.dtype,
            "max_model_len": None if context_limit == NO_LIMIT else context_limit,
            "tensor_parallel_size": self.tensor_parallel_size,
            "enable_prefix_caching": True,
            "generation_config": "vllm",
            "disable_log_stats": True,
        }
        if policy.spec.adapter:
            config = json.loads((Path(policy.spec.adapter) / "adapter_config.json").read_bytes())
            rank = max([config["r"], *(config.get("rank_pattern") or {}).values()])
            allowed = next((allowed for allowed in _LORA_RANKS if allowed >= rank), rank)
            arguments |= {"enable_lora": True, "max_lora_rank": allowed}
        return arguments | self.engine_args


def _rounded_copy(policy: Policy, arguments: dict[str, Any]) -> RoundedCopy | None:
    """Saves stochastically rounded weights if vLLM's own rounding would undo a small update."""
    from driftline.models.loading import needs_rounding

    can_load = arguments.get("load_format", "auto") in _READS_SAFETENSORS
    if "model_weights" in arguments or not (
        can_load and needs_rounding(policy, arguments["dtype"])
    ):
        return None
    return RoundedCopy(policy, arguments["dtype"])


def _best_dtype() -> str:
    """The dtype for `auto`. Asks vLLM, since torch would start CUDA in this process too."""
    import torch
    from vllm.platforms import current_platform as platform

    fast = not platform.is_cpu() and torch.bfloat16 in platform.supported_dtypes
    return "bfloat16" if fast else "float32"


def _lora_request(policy: Policy, number: int) -> Any:
    from vllm.lora.request import LoRARequest

    # vLLM's prefix cache knows an adapter by its name, so the name is its digest.
    return LoRARequest(policy.contents["adapter"], number, policy.spec.adapter)


class VllmEngine(Engine):
    def __init__(
        self, llm: Any, policy: Policy, concurrency: int, files: RoundedCopy | None
    ) -> None:
        self._llm, self._files = llm, files
        self.concurrency = concurrency
        self._adapter = _lora_request(policy, 1) if policy.spec.adapter else None

    async def free_gpu(self) -> None:
        # Level 1 keeps the weights in main memory. An adapter's base is never loaded again.
        await self._llm.sleep(level=1)

    async def switch_to(self, policy: Policy) -> None:
        """Loads newer weights, or a newer adapter. Call it while no request is running."""
        try:
            if await self._llm.is_sleeping():
                await self._llm.wake_up()
            if old := self._adapter:
                # Under the old id, vLLM would keep the old weights.
                self._adapter = _lora_request(policy, old.lora_int_id + 1)
                await self._llm.remove_lora(old.lora_int_id)
            else:
                path = {"weights_path": policy.spec.model}
                await self._llm.collective_rpc("reload_weights", kwargs=path)
            await self.clear()
        except Exception as error:
            raise DriftlineError(
                f"vLLM did not take the new weights ({one_line(error)}). Finished rounds are kept: "
                "mend the cause in its log above, or set sample.sampler=transformers."
            ) from error

    async def clear(self) -> None:
        if not await self._llm.reset_prefix_cache():
            raise RuntimeError("its prefix cache could not be emptied")

    async def generate(self, request: Request) -> Completion:
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        parameters = SamplingParams(
            **request.distribution.options(),
            max_tokens=request.max_tokens,
            stop_token_ids=list(request.stop_ids),
            seed=request.seed,
            logprobs=request.alternatives,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        prompt, name = tokens_input(request.prompt_ids), uuid.uuid4().hex
        stream = self._llm.generate(prompt, parameters, name, lora_request=self._adapter)
        try:
            output = [result async for result in stream][-1].outputs[0]
            if output.finish_reason not in ("stop", "length"):
                raise RuntimeError(f"the request ended with '{output.finish_reason}'")
        except Exception as error:
            raise DriftlineError(
                f"vLLM failed on {request.trajectory_id} ({one_line(error)}). Finished shards are "
                "kept: mend the cause in its log above and run again."
            ) from error
        ids = list(output.token_ids)
        steps = zip(ids, output.logprobs, strict=True)
        listed = output.logprobs if request.alternatives else ()
        others = [{token: odds.logprob for token, odds in step.items()} for step in listed]
        return Completion(ids, [step[token].logprob for token, step in steps], others)

    async def close(self) -> None:
        self._llm.shutdown()
        del self._llm  # its finaliser raises if it is left until the interpreter exits
        if self._files:
            self._files.delete()
