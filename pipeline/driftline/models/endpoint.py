"""A model behind an OpenAI-compatible chat endpoint: a judge, a partner or a teacher."""

import asyncio
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, ClassVar
from urllib.parse import parse_qsl, urlsplit

from pydantic import AfterValidator, Field, JsonValue

from driftline.core import progress, secrets
from driftline.core.errors import BadInputError, DriftlineError
from driftline.core.spec import RUNTIME, Spec

if TYPE_CHECKING:
    import openai

_LONGEST_PAUSE = 120
"""The client waits as long as Retry-After says, up to this many seconds."""
_PING_SECONDS = 15
_UNSUPPORTED = re.compile(r"unsupported (?:parameter|value): \W*(max_tokens|temperature)\b")
"""How OpenAI's reasoning models refuse a parameter. On Azure, a name does not show the model."""
_WITHOUT = {
    "logprobs": "gives no log-probabilities, so its stated scores count",
    "temperature": "takes no temperature, so it samples at its own",
}


def _complete_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("expected a URL such as http://127.0.0.1:8000/v1")
    if parts.username or parts.password or re.search("key|token|secret", parts.query, re.I):
        raise ValueError("put the key in the variable that api_key_env names, not in the URL")
    path = parts.path.rstrip("/").removesuffix("/chat/completions")
    return parts._replace(path=path or "/v1").geturl()


BaseUrl = Annotated[str, AfterValidator(_complete_url)]


def api_key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise BadInputError(f"${variable} holds more than a key. Set it again.")
    secrets.remember({"api_key": key})  # a server may echo it
    return key


def openai_client(base_url: str, key: str, retries: int, timeout: float) -> "openai.AsyncOpenAI":
    import openai

    # The client would add each request's path after the query.
    address, _, query = base_url.partition("?")
    parameters = dict(parse_qsl(query, keep_blank_values=True))
    is_azure = "api-version" in parameters
    return openai.AsyncOpenAI(
        base_url=address,
        default_query=parameters,
        api_key=key or "none",
        default_headers={"api-key": key} if key and is_azure else None,
        max_retries=retries,
        timeout=timeout,
    )


class EndpointSettings(Spec):
    role: ClassVar[str] = "judge"
    """What messages call the model."""

    base_url: Annotated[BaseUrl | None, RUNTIME] = None
    request: dict[str, JsonValue] = {}
    extra_headers: Annotated[dict[str, str], RUNTIME] = {}
    api_key_env: Annotated[str, RUNTIME] = "OPENAI_API_KEY"
    concurrency: Annotated[int, RUNTIME] = Field(default=16, ge=1)
    retries: Annotated[int, RUNTIME] = Field(default=3, ge=0)
    timeout: Annotated[float, RUNTIME] = Field(default=120, gt=0)


class NoReplyError(Exception):
    """One request failed. Others may well succeed."""

    def __init__(self, cause: str, *, is_timeout: bool = False) -> None:
        super().__init__(secrets.hidden(cause))
        self.is_timeout = is_timeout


class Endpoint:
    def __init__(self, settings: EndpointSettings, model: str) -> None:
        assert settings.base_url
        self._settings, self._model, key = settings, model, api_key(settings.api_key_env)
        if key and "api_key_env" not in settings.model_fields_set:
            _warn_if_not_openai(settings.role, str(urlsplit(settings.base_url).hostname))
        self._client = openai_client(settings.base_url, key, settings.retries, settings.timeout)
        self._semaphore = asyncio.Semaphore(settings.concurrency)
        self._refused: set[str] = set()
        """The parameters that the server has refused, which are no longer sent."""

    async def complete(self, parameters: Mapping[str, Any]) -> Any:
        """Posts a chat request. Raises NoReplyError, or DriftlineError if all would fail."""
        import openai

        settings = self._settings
        async with self._semaphore:
            try:
                # The client's own timeout starts afresh with every byte that trickles in.
                tries = settings.retries + 1
                async with asyncio.timeout(tries * settings.timeout + (tries - 1) * _LONGEST_PAUSE):
                    return await self._post(parameters)
            except (TimeoutError, openai.APITimeoutError):
                raise NoReplyError(
                    f"no reply within {settings.timeout:g} s", is_timeout=True
                ) from None
            except openai.AuthenticationError:
                raise BadInputError(
                    f"The {settings.role} at {settings.base_url} refused our key. Put one that may "
                    f"use {self._model} in ${settings.api_key_env}."
                ) from None  # its message may quote the key
            except openai.NotFoundError as error:
                raise BadInputError(
                    f"{settings.base_url} has no chat model named {self._model} "
                    f"({secrets.hidden(error.response.text)[:300]}). Correct its base_url or model."
                ) from None
            except openai.APIStatusError as error:
                self._stop_on_long_pause(error.response.headers.get("retry-after", ""))
                raise NoReplyError(f"status {error.status_code}: {error.response.text}") from None
            except openai.APIConnectionError:
                raise NoReplyError(f"nothing answers at {settings.base_url}") from None
            except (openai.APIError, ValueError, RecursionError) as error:
                raise NoReplyError(f"{type(error).__name__}: {error}") from None

    async def ping(self) -> None:
        """Warns if the server does not answer. It may be meant to start after sampling ends."""
        import openai

        settings = self._settings
        try:
            quick = self._client.with_options(max_retries=0, timeout=_PING_SECONDS)
            await quick.models.list(extra_headers=settings.extra_headers)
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

    async def _post(self, parameters: Mapping[str, Any]) -> Any:
        import openai

        settings, own = self._settings, self._accepted(parameters)
        body = {"model": self._model, **own, **settings.request}
        try:
            given = {name: value for name, value in body.items() if value is not None}
            options: Any = {"headers": settings.extra_headers}
            return await self._client.post(
                "/chat/completions", body=given, cast_to=object, options=options
            )
        except openai.APIStatusError as error:
            if (name := _refused_parameter(error)) is None or name not in own:
                raise
        if name in _WITHOUT and name not in self._refused:
            progress.warn(f"{self._model} {_WITHOUT[name]}.")
        self._refused.add(name)
        return await self._post(parameters)

    def _accepted(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        refused = self._refused | ({"top_logprobs"} if "logprobs" in self._refused else set())
        own = {name: value for name, value in parameters.items() if name not in refused}
        # Not the newer name from the start: a server that lacks it would set no cap, silently.
        if "max_tokens" in refused:
            own["max_completion_tokens"] = parameters["max_tokens"]
        return own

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


@cache
def _warn_if_not_openai(role: str, host: str) -> None:
    if not f".{host}".endswith(".api.openai.com"):
        progress.warn(
            f"$OPENAI_API_KEY is set, and goes to the {role} at {host}, which is not OpenAI's. "
            "Name that server's own variable in api_key_env, or this one if you mean it."
        )


def _refused_parameter(error: "openai.APIStatusError") -> str | None:
    said = error.response.text.lower()
    if error.status_code not in (400, 403, 422):
        return None
    if unsupported := _UNSUPPORTED.search(said):
        return unsupported[1]
    return "logprobs" if "logprob" in said else None
