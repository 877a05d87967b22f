"""Samples with vLLM in this process. Requests stream in, with no barrier between turns."""

import importlib.util
import json
import math
import uuid
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import Field, JsonValue, field_validator

from driftline.core.errors import BadInputError, DriftlineError, one_line
from driftline.models.chat import NO_LIMIT
from driftline.models.policy import Policy
from driftline.models.samplers import Completion, Engine, ExactSampler, Learner, Request

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_MEMORY_BESIDE_TRAINING = 0.3
"""vLLM's share of the memory of a GPU that also trains. By default it would take it all."""
_HASHED_ARGS = (
    *("quantization", "kv_cache_dtype", "hf_overrides", "load_format", "model_weights"),
    *("logits_processors", "logprobs_mode", "override_generation_config"),
)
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
        return given

    def identity(self) -> dict[str, Any]:
        return {k: v for k, v in self.engine_args.items() if k in _HASHED_ARGS}

    @property
    def gpus_per_replica(self) -> int:
        others = (self.engine_args.get(f"{way}_parallel_size", 1) for way in ("pipeline", "data"))
        return self.tensor_parallel_size * math.prod(n for n in others if isinstance(n, int))

    def check(self, policy: Policy) -> None:
        if importlib.util.find_spec("vllm") is None:
            raise BadInputError(
                "The vllm sampler needs vLLM, which is not installed. Install Driftline's [vllm] "
                "extra (`make install GPU=1` in a clone), or use the slower embedded sampler with "
                "--set sample.sampler=transformers."
            )

    async def start(self, policy: Policy, context_limit: int) -> Engine:
        from vllm import AsyncEngineArgs
        from vllm.v1.engine.async_llm import AsyncLLM

        arguments = self.arguments(policy, context_limit)
        rounded = _rounded_copy(policy, arguments)
        if rounded:
            arguments |= {"model": rounded.name, "revision": None}
        try:
            llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments))
            return VllmEngine(llm, policy, self.concurrency, rounded)
        except Exception as error:
            raise DriftlineError(
                f"vLLM did not start ({one_line(error)}). Its log above has the cause; check the "
                "sampler's engine_args and tensor_parallel_size, and policy.max_context."
            ) from error
        finally:  # the engine may read the copy's small files later, but not its weights
            for file in Path(rounded.name).glob("*.safetensors") if rounded else ():
                file.unlink()

    async def follow(self, learner: Learner, context_limit: int, engine: Engine | None) -> Engine:
        if isinstance(engine, VllmEngine):
            await engine.switch_to(learner.snapshot())
            return engine
        sharing = {"gpu_memory_utilization": _MEMORY_BESIDE_TRAINING} | self.engine_args
        sampler = self.model_copy(update={"engine_args": sharing})
        return await sampler.start(learner.snapshot(), context_limit)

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


def _rounded_copy(policy: Policy, arguments: dict[str, Any]) -> TemporaryDirectory[str] | None:
    """Saves stochastically rounded weights if vLLM's own rounding would undo a small update."""
    from driftline.models.loading import needs_rounding
    from driftline.models.saving import write_rounded_copy

    has_other_weights = arguments.keys() & {"load_format", "model_weights"}
    if has_other_weights or not needs_rounding(policy, arguments["dtype"]):
        return None
    folder = TemporaryDirectory(prefix="driftline-rounded-")
    write_rounded_copy(policy, Path(folder.name), arguments["dtype"])
    return folder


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
        self, llm: Any, policy: Policy, concurrency: int, files: TemporaryDirectory[str] | None
    ) -> None:
        self._llm, self._files = llm, files
        self.concurrency = concurrency
        self._adapter = _lora_request(policy, 1) if policy.spec.adapter else None

    async def switch_to(self, policy: Policy) -> None:
        """Loads newer weights, or a newer adapter. Call it while no request is running."""
        try:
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
            self._files.cleanup()
