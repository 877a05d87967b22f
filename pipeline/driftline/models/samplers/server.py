"""A vLLM server, reached through its completions endpoint with token ids."""

import asyncio
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import Field

from driftline.core.errors import BadInputError, DriftlineError, one_line
from driftline.models.endpoint import BaseUrl, api_key, openai_client
from driftline.models.policy import Policy
from driftline.models.samplers import Completion, Engine, ExactSampler, Request

_CONNECT_SECONDS = 15


class ServerSampler(ExactSampler):
    loads_weights: ClassVar[bool] = False

    base_url: BaseUrl
    served_model: str | None = None
    api_key_env: str = "VLLM_API_KEY"
    concurrency: int = Field(default=256, ge=1)
    retries: int = Field(default=5, ge=0)
    timeout: float = Field(default=600, gt=0)

    def identity(self) -> dict[str, Any]:
        return {"served_model": self.served_model} if self.served_model else {}

    def check(self, policy: Policy) -> None:
        with asyncio.Runner() as loop:
            engine = loop.run(self.start(policy, 0))
            loop.run(engine.close())

    async def start(self, policy: Policy, context_limit: int) -> Engine:
        key = api_key(self.api_key_env)
        client = openai_client(self.base_url, key, self.retries, self.timeout)
        try:
            model, served_limit = await self._find_model(client, policy)
        except BaseException:
            await client.close()
            raise
        return ServerEngine(client, self.base_url, model, self.concurrency, served_limit)

    async def _find_model(self, client: Any, policy: Policy) -> tuple[str, int | None]:
        """The policy's name on the server, and its context length there."""
        import openai

        quick = client.with_options(
            timeout=min(self.timeout, _CONNECT_SECONDS), max_retries=min(self.retries, 2)
        )
        try:
            served = {card.id: card.model_dump() for card in (await quick.models.list()).data}
        except (openai.AuthenticationError, openai.PermissionDeniedError) as error:
            raise BadInputError(
                f"The server at {self.base_url} refused our key. Put it in ${self.api_key_env}."
            ) from error
        except (openai.APIError, AttributeError, TypeError, ValueError) as error:
            raise BadInputError(
                f"No vLLM server answers at {self.base_url} ({one_line(error)}). Start one with "
                f"`vllm serve {policy.spec.model}`, or correct sample.sampler.base_url."
            ) from error
        wanted = self.served_model or policy.spec.adapter or policy.spec.model
        for card in served.values():
            if wanted in (card["id"], card.get("root")):
                base = served.get(card.get("parent"), card)  # an adapter has its base's limit
                return card["id"], base.get("max_model_len")
        raise BadInputError(
            f"The server at {self.base_url} serves {', '.join(served) or 'nothing'}, not {wanted}. "
            "Serve the policy, or set sample.sampler.served_model if it goes by another name."
        )


@dataclass(eq=False)
class ServerEngine(Engine):
    client: Any
    base_url: str
    model: str
    concurrency: int
    context_limit: int | None

    async def generate(self, request: Request) -> Completion:
        import openai

        body = request.distribution.options() | {
            "model": self.model,
            "prompt": request.prompt_ids,
            "max_tokens": request.max_tokens,
            "stop_token_ids": list(request.stop_ids),
            "seed": request.seed,
            "n": 1,
            "logprobs": request.alternatives,
            "return_tokens_as_token_ids": True,
            "return_token_ids": True,
        }
        try:
            response = await self.client.post("/completions", body=body, cast_to=object)
        except openai.APIError as error:
            raise self._failure(request, one_line(error)) from error
        try:
            choice = response["choices"][0]
            ids, logprobs = list(choice["token_ids"]), list(choice["logprobs"]["token_logprobs"])
        except (LookupError, TypeError) as error:
            cause = "its reply has no token ids or log-probabilities, so it is not vLLM"
            raise self._failure(request, cause) from error
        if (ending := choice.get("finish_reason")) not in ("stop", "length"):
            raise self._failure(request, f"the request ended with '{ending}'")
        steps = choice["logprobs"].get("top_logprobs") or () if request.alternatives else ()
        others = [{int(k.removeprefix("token_id:")): v for k, v in s.items()} for s in steps]
        return Completion(ids, logprobs, others)

    async def close(self) -> None:
        await self.client.close()

    def _failure(self, request: Request, cause: str) -> DriftlineError:
        return DriftlineError(
            f"The server at {self.base_url} failed on {request.trajectory_id} ({cause}). "
            "Finished shards are kept: mend or restart the server and run again."
        )
