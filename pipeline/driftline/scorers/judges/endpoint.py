"""A judge's model behind an OpenAI-compatible chat endpoint."""

import asyncio
import os
import re
import time
from collections import Counter
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import openai

from driftline.core import progress
from driftline.core.errors import BadInputError, DriftlineError
from driftline.models.samplers.server import openai_client
from driftline.scorers.judges.asking import NoVerdictError, Question, Reply, digit_tokens
from driftline.scorers.judges.settings import ChatModel

_LONGEST_PAUSE = 120
"""The client waits as long as Retry-After says, up to this many seconds."""
_SHORTEST_SECRET = 8
_TOP_LOGPROBS = 20
_PING_SECONDS = 15
_UNSUPPORTED = re.compile(r"unsupported (?:parameter|value): \W*(max_tokens|temperature)\b")
"""How OpenAI's reasoning models refuse a parameter. On Azure, a name does not show the model."""
_WITHOUT = {
    "logprobs": "gives no log-probabilities, so its stated scores count",
    "temperature": "takes no temperature, so it samples at its own",
}


class Endpoint:
    def __init__(self, settings: ChatModel, usage: Counter[str]) -> None:
        assert settings.base_url
        self._settings, self._usage = settings, usage
        self._key = os.environ.get(settings.api_key_env, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise BadInputError(f"${settings.api_key_env} holds more than a key. Set it again.")
        self._client = openai_client(
            settings.base_url, self._key, settings.retries, settings.timeout
        )
        self._semaphore = asyncio.Semaphore(settings.concurrency)
        self._refused: set[str] = set()
        """The parameters that the server has refused, which are no longer sent."""

    async def answer(self, question: Question, seed: int) -> Reply:
        settings = self._settings
        async with self._semaphore:
            self._usage["calls"] += 1
            try:
                # The client's own timeout starts afresh with every byte that trickles in.
                tries = settings.retries + 1
                async with asyncio.timeout(tries * settings.timeout + (tries - 1) * _LONGEST_PAUSE):
                    response = await self._post(question)
            except (TimeoutError, openai.APITimeoutError):
                raise NoVerdictError(f"no reply within {settings.timeout:g} s", "timeout") from None
            except openai.AuthenticationError:
                raise BadInputError(
                    f"The {settings.role} at {settings.base_url} refused our key. Put one that may "
                    f"use {settings.model} in ${settings.api_key_env}."
                ) from None  # its message may quote the key
            except openai.NotFoundError as error:
                raise BadInputError(
                    f"{settings.base_url} has no chat model named {settings.model} "
                    f"({self._redacted(error.response.text)[:300]}). Correct its base_url or model."
                ) from None
            except openai.APIStatusError as error:
                self._stop_on_long_pause(error.response.headers.get("retry-after", ""))
                said = self._redacted(error.response.text)
                raise NoVerdictError(f"status {error.status_code}: {said}") from None
            except openai.APIConnectionError:
                raise NoVerdictError(f"nothing answers at {settings.base_url}") from None
            except (openai.APIError, ValueError, RecursionError) as error:
                raise NoVerdictError(f"{type(error).__name__}: {self._redacted(error)}") from None
        return self._read(response)

    async def ping(self) -> None:
        """Warns if the server does not answer. It may be meant to start after sampling ends."""
        settings = self._settings
        try:
            await self._client.with_options(max_retries=0, timeout=_PING_SECONDS).models.list()
        except openai.AuthenticationError:
            progress.warn(f"{settings.base_url} refuses the key in ${settings.api_key_env}.")
        except openai.APIConnectionError:
            progress.warn(f"No judge answers at {settings.base_url} yet.")
        except (openai.APIError, AttributeError, TypeError, ValueError):
            pass  # the server answered, and listing models is optional
        finally:
            await self.close()

    async def close(self) -> None:
        await self._client.close()

    async def _post(self, question: Question) -> Any:
        settings, own = self._settings, self._parameters(question)
        body = {"model": settings.model, "messages": question.messages, **own, **settings.request}
        try:
            given = {name: value for name, value in body.items() if value is not None}
            return await self._client.post("/chat/completions", body=given, cast_to=object)
        except openai.APIStatusError as error:
            if (name := _refused_parameter(error)) is None or name not in own:
                raise
        if name in _WITHOUT and name not in self._refused:
            progress.warn(f"{settings.model} {_WITHOUT[name]}.")
        self._refused.add(name)
        return await self._post(question)

    def _parameters(self, question: Question) -> dict[str, Any]:
        # Not the newer name from the start: a server that lacks it would set no cap, silently.
        cap = "max_completion_tokens" if "max_tokens" in self._refused else "max_tokens"
        parameters: dict[str, Any] = {cap: self._settings.max_tokens}
        if "temperature" not in self._refused:
            parameters["temperature"] = self._settings.temperature
        if question.wants_odds and "logprobs" not in self._refused:
            parameters |= {"logprobs": True, "top_logprobs": _TOP_LOGPROBS}
        return parameters

    def _stop_on_long_pause(self, retry_after: str) -> None:
        """Stops the stage on a long Retry-After, which the client would give up on or ignore."""
        with suppress(ValueError, TypeError):
            if "," in retry_after:  # an HTTP date
                pause = parsedate_to_datetime(retry_after).timestamp() - time.time()
            else:
                pause = float(retry_after)
            if pause > _LONGEST_PAUSE:
                raise DriftlineError(
                    f"The {self._settings.role} at {self._settings.base_url} asks for a pause of "
                    f"{pause:.0f} s. Finished work is kept: run again after that."
                )

    def _read(self, response: Any) -> Reply:
        with suppress(LookupError, TypeError, ValueError):
            used = response["usage"]
            self._usage["prompt_tokens"] += int(used["prompt_tokens"])
            self._usage["reply_tokens"] += int(used["completion_tokens"])
        try:
            choice = response["choices"][0]
            text = choice["message"]["content"]
            if not isinstance(text, str):
                text = "".join(part.get("text") or "" for part in text)
        except (LookupError, TypeError, AttributeError):
            raise NoVerdictError(f"the reply holds no text: {self._redacted(response)}") from None
        tokens = []
        with suppress(LookupError, TypeError, ValueError, AttributeError):
            tokens = digit_tokens(
                (entry["token"], [(top["token"], top["logprob"]) for top in entry["top_logprobs"]])
                for entry in choice["logprobs"]["content"]
            )
        return Reply(self._redacted(text), choice.get("finish_reason") == "length", tokens)

    def _redacted(self, said: object) -> str:
        """Hides the API key, which a server may echo. Short keys are placeholders, like EMPTY."""
        is_secret = len(self._key) >= _SHORTEST_SECRET
        return str(said).replace(self._key, "[key]") if is_secret else str(said)


def _refused_parameter(error: openai.APIStatusError) -> str | None:
    said = error.response.text.lower()
    if error.status_code not in (400, 403, 422):
        return None
    if unsupported := _UNSUPPORTED.search(said):
        return unsupported[1]
    return "logprobs" if "logprob" in said else None
