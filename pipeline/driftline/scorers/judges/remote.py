"""A judge's model behind a chat endpoint."""

from collections import Counter
from contextlib import suppress
from typing import Any

from driftline.core.logs import is_cut_off
from driftline.core.secrets import hidden
from driftline.models.endpoint import Endpoint, NoReplyError
from driftline.scorers.judges.asking import (
    TOP_LOGPROBS,
    NoVerdictError,
    Question,
    Reply,
    digit_tokens,
)
from driftline.scorers.judges.settings import ChatModel

_ODDS = {"logprobs": True, "top_logprobs": TOP_LOGPROBS}


class Remote:
    def __init__(self, settings: ChatModel, usage: Counter[str]) -> None:
        self._settings, self._usage = settings, usage
        self._endpoint = Endpoint(settings, settings.model)

    async def answer(self, question: Question, seed: int) -> Reply:
        parameters = self._settings.model_dump(include={"max_tokens", "temperature"})
        parameters |= {"messages": question.messages} | (_ODDS if question.wants_odds else {})
        try:
            response = await self._endpoint.complete(parameters)
        except NoReplyError as error:
            self._usage["calls"] += 1
            raise NoVerdictError(str(error), "timeout" if error.is_timeout else "error") from None
        self._usage["calls"] += 1
        return self._read(response)

    async def close(self) -> None:
        await self._endpoint.close()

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
            raise NoVerdictError(f"the reply holds no text: {hidden(str(response))}") from None
        tokens = []
        with suppress(LookupError, TypeError, ValueError, AttributeError):
            tokens = digit_tokens(
                (entry["token"], [(top["token"], top["logprob"]) for top in entry["top_logprobs"]])
                for entry in choice["logprobs"]["content"]
            )
        return Reply(hidden(text), is_cut_off(choice.get("finish_reason")), tokens)
