"""Detects the stop tokens with which a chat template ends a turn."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from driftline.models.dialects import probes
from driftline.models.dialects.control_tokens import any_of
from driftline.models.dialects.probes import ANSWER, VALUE, Template, after_question, said
from driftline.models.dialects.reasoning import Reasoning


@dataclass(frozen=True)
class Endings:
    text: str
    """The text that the template appends to a dialogue's last reply."""
    stop_token: str
    """The token that ends a reply without tool calls. Empty if the template shows none."""
    listed: Collection[str]
    """The stop tokens that the model's configs name."""
    tokens: re.Pattern[str]

    @classmethod
    def probe(
        cls,
        template: Template,
        reasoning: Reasoning,
        special: Collection[str],
        listed: Collection[str],
    ) -> "Endings":
        tokens, reply = any_of({*special, *listed}), said("assistant", ANSWER)
        text = after_question(template, reply).partition(ANSWER)[2]
        # A token that also closes a thought would stop the reply before its answer.
        found = [token for token in tokens.findall(text) if token != reasoning.closer]
        if not text.strip():  # as in GLM, where the model writes the next role's marker
            followed = after_question(template, reply, said("user", probes.FOLLOW_UP))
            marker = tokens.match(followed.partition(ANSWER)[2].lstrip())
            found = [marker[0]] if marker else []
        return cls(text, next(iter(found), ""), listed, tokens)

    @property
    def before_stop(self) -> str:
        """Any markup that the model writes between its answer and its stop token."""
        before, stop, _ = self.text.partition(self.stop_token or "\0")
        return before.strip() if stop else ""

    def after_calls(self, finished: str, answered: str) -> str:
        """The stop token after tool calls, from a call rendered without and with its result."""
        ending = finished.rpartition(VALUE)[2]
        between = answered.partition(probes.RESULT)[0].rpartition(VALUE)[2]
        stops = {*self.listed, self.stop_token}
        if known := [token for token in self.tokens.findall(between) if token in stops]:
            is_next_role = not self.text.strip() and known[0] == self.stop_token
            if not is_next_role or self.tokens.findall(between)[0] == self.stop_token:
                return str(known[0])
        if not self.text.strip():
            return next(iter(self.tokens.findall(between.removeprefix(ending))), self.stop_token)
        last = self.tokens.findall(ending)[-1:]
        return last[0] if last and ending.rstrip().endswith(last[0]) else self.stop_token

    def strip_stop(self, reply: str, stop_token: str) -> str:
        """Cuts a rendered reply before its stop token."""
        for token in filter(None, (stop_token, self.stop_token)):
            if token in reply:  # from the end: the reply's text may contain a non-special one
                return reply.rsplit(token, max(1, self.text.count(token)))[0]
        return reply.removesuffix(self.text)
