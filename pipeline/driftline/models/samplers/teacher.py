"""A teacher behind any chat endpoint, which plays the environment in the policy's place.

It answers in messages and not in ids, so its replies are written in the student's own template.
"""

import asyncio
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, ClassVar

from pydantic import Field

from driftline.core.errors import BadInputError
from driftline.core.logs import LogMessage, is_cut_off, reasoning_and_content, with_call_ids
from driftline.core.records import ToolSchema
from driftline.core.secrets import hidden
from driftline.core.spec import RUNTIME
from driftline.models.endpoint import BaseUrl, Endpoint, EndpointSettings, NoReplyError
from driftline.models.policy import Policy
from driftline.models.samplers import Completion, Distribution, Engine, Request, Sampler

_ONLY_A_TEACHER = "The sampler `chat` serves only in sample.sampler. Give a judge a base_url."
_SENT = ("role", "content", "tool_calls", "tool_call_id")


class ChatSampler(Sampler, EndpointSettings):
    loads_weights: ClassVar[bool] = False
    role: ClassVar[str] = "teacher"

    base_url: Annotated[BaseUrl, RUNTIME]
    model: str = Field(min_length=1)
    revision: str | None = None

    def check(self, policy: Policy) -> None:
        raise BadInputError(_ONLY_A_TEACHER)

    def check_with(self, tools: Sequence[ToolSchema]) -> None:
        """Makes one real request, since many servers list no models or list any name."""

        async def ask() -> None:
            engine, said = Teacher(self), [{"role": "user", "content": "Say hello."}]
            try:
                await engine.reply(said, tools, Request("", [], 16, (), 0, Distribution()))
            finally:
                await engine.close()

        try:
            asyncio.run(ask())
        except NoReplyError as error:
            raise BadInputError(
                f"The teacher {self.model} gave no reply ({str(error)[:400]}). Check the base_url "
                "and the model in sample.sampler, and that its server accepts any tools."
            ) from None

    async def start(self, policy: Policy, context_limit: int) -> Engine:
        return Teacher(self)


def teacher_of(sampling: Mapping[str, Any]) -> str | None:
    """The teacher that a sample's stored settings name, if any."""
    sampler = sampling.get("sampler", {})
    return str(sampler["model"]) if sampler.get("kind") == "chat" else None


class Teacher(Engine):
    def __init__(self, settings: ChatSampler) -> None:
        self._endpoint, self.concurrency = Endpoint(settings, settings.model), settings.concurrency

    async def generate(self, request: Request) -> Completion:
        raise BadInputError(_ONLY_A_TEACHER)

    async def reply(
        self, messages: Sequence[LogMessage], tools: Sequence[ToolSchema], request: Request
    ) -> LogMessage:
        """The next message. Of `request`, it takes the cap, the seed and the distribution."""
        # Only what differs from the usual, since not every server knows top_k or min_p.
        parameters = request.distribution.model_dump(exclude_defaults=True) | {
            "temperature": request.distribution.temperature,
            "messages": [{k: m[k] for k in _SENT if k in m} for m in with_call_ids(messages)],
            "tools": list(tools) or None,
            "max_tokens": request.max_tokens,
            "seed": request.seed % 2**31,
        }
        response = await self._endpoint.complete(parameters)
        with suppress(LookupError, TypeError, AttributeError):
            return _message(response["choices"][0])
        raise NoReplyError(f"the response holds no message: {response}")

    async def close(self) -> None:
        await self._endpoint.close()


def _message(choice: Any) -> LogMessage:
    thought, content = map(hidden, reasoning_and_content(choice["message"]))
    message: LogMessage = {"role": "assistant", "content": content}
    message |= {"reasoning_content": thought} if thought else {}
    message |= {"finish_reason": "length"} if is_cut_off(choice.get("finish_reason")) else {}
    for call in choice["message"].get("tool_calls") or ():
        name, arguments = call["function"]["name"], _arguments(call["function"]["arguments"])
        function = {"name": name, "arguments": arguments}
        own = {name: value for name, value in call.items() if value is not None}
        message.setdefault("tool_calls", []).append(
            own | {"type": "function", "function": function}
        )
    return message


def _arguments(given: Any) -> str:
    """Where a model writes its arguments as a string, as Granite does, vLLM encodes them twice."""
    text = given if isinstance(given, str) else json.dumps(given)
    with suppress(ValueError):
        text = inner if isinstance(inner := json.loads(text), str) else text
    return hidden(text)
