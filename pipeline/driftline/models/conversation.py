"""Keeps a dialogue's token ids up to date as replies and feedback are added.

Sampled ids are never re-encoded where the chat template only appends. Where it rewrites history,
the context is what deployment would render.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

from driftline.core.logs import LogMessage, as_message, reasoning_and_content
from driftline.core.records import (
    THINK,
    THINK_END,
    Message,
    ToolSchema,
    end_of_stop_text,
    shared_prefix,
    without_reasoning,
)
from driftline.models.chat import Chat
from driftline.models.dialects.rendering import Repair


class Conversation:
    """`context` holds the ids that the next reply is sampled after.

    Messages may be given in OpenAI's form or the common form. `messages` holds the common form.
    """

    def __init__(
        self, chat: Chat, opening: Sequence[Mapping[str, Any]], tools: Sequence[ToolSchema] = ()
    ) -> None:
        self.chat, self.tools = chat, tools
        self.said: list[LogMessage] = list(map(dict, opening))
        """The context's messages as they were given. Sampled replies are not among them."""
        self.messages = [as_message(dict(message)) for message in opening]
        self.repairs: set[Repair] = set()
        """The workarounds that the chat template has needed so far."""
        self._history = chat.prepare(opening, tools)
        self._rendered = chat.dialect.render(self._history, tools, self.repairs)
        self.context = chat.encode(self._rendered)
        self.kept = 0
        """How many ids of `context` are shared with the previous context and reply."""
        self._reply: list[int] = []
        self._reply_text = ""

    def copy(self) -> Self:
        other = copy.copy(self)  # the lists of ids are replaced, and never changed
        other.messages, other._history = list(self.messages), list(self._history)
        other.said = list(self.said)
        return other

    def write(self, message: LogMessage, next_role: str | None = None) -> list[int]:
        """Adds a logged reply, and returns the ids that the policy would have sampled for it.

        If the reply has reasoning and the prompt had turned reasoning off, `context` changes.
        """
        chat, dialect, reasoning = self.chat, self.chat.dialect, self.chat.dialect.reasoning
        reply = dialect.prepare(message, self.tools, next_role)
        prompt, text = dialect.write(self._rendered, reply, self.tools, self.repairs)
        if prompt != self._rendered:  # no id of a logged dialogue was sampled, so encode it anew
            context = self._encode_anew(prompt)
            self.kept = min(self.kept, shared_prefix(self.context, context))
            self.context, self._rendered = context, prompt
        if _ends_in_thought(message):
            text = text.rpartition(reasoning.closer + reasoning.section_start)[0].rstrip() or text
        if reasoning.is_verbatim and reasoning.is_open_in(prompt) and THINK_END in reply["content"]:
            rest = reply["content"].removeprefix(THINK).lstrip()  # as if it had been sampled
            reply["content"] = reasoning.prefill(prompt) + rest
        stop_id = chat.stop_id(dialect.stop_token(reply, self.tools, next_role))
        self._reply, self._reply_text = [*chat.encode_continuation(text), stop_id], text
        self.messages.append(as_message(message))
        self._history.append(reply)
        self.said.append(message)
        return self._reply

    def begin_with(self, lead: str) -> list[int]:
        """The ids that prefill a reply with `lead`, with no reasoning before it."""
        return self.chat.encode_continuation(self.chat.plain_reply_start + lead) if lead else []

    def read(self, ids: Sequence[int]) -> str:
        """Parses ids sampled after `context` into the common form, without adding the reply."""
        reasoning = self.chat.dialect.reasoning
        is_closed = reasoning.closer in self.chat.decode(ids)
        return self.chat.read(ids, self._rendered if is_closed else "").text

    def length_to_stop_text(self, ids: Sequence[int], texts: Sequence[str]) -> int | None:
        """How many sampled ids reach the first stop text outside the reasoning. None if none does.

        Cutting there after sampling gives the same distribution on every engine. A stop token that
        follows the stop text directly is counted.
        """
        visible = without_reasoning(self.read(ids)) if texts else ""
        if (end := end_of_stop_text(visible, texts)) is None:
            return None
        reply = self.chat.decode(ids)
        if (start := reply.rfind(visible)) < 0:  # an answer in several sections
            return None
        size = self.chat.length_to_write(ids, reply[: start + end])
        return size + (size < len(ids) and ids[size] in self.chat.stop_ids)

    def add_reply(self, ids: Sequence[int], *, is_cut_off: bool = False) -> str:
        """Adds a sampled reply, and returns its text without the stop token."""
        chat, written = self.chat, self.chat.without_stop(ids)
        self._reply, self._reply_text = list(ids), chat.tokens.decode_disguised(written)
        parsed = chat.read(ids, self._rendered, self.tools, is_cut_off=is_cut_off)
        self.messages.append(Message(role="assistant", content=parsed.text))
        self._history.append(parsed.message)
        return chat.decode(written)

    def add_feedback(self, feedback: Sequence[Mapping[str, Any]]) -> None:
        """Adds the environment's feedback on the last reply, and updates `context`."""
        chat, has_calls = self.chat, bool(self._history[-1].get("calls"))
        self.messages += (as_message(dict(message)) for message in feedback)
        self.said += map(dict, feedback)
        self._history += chat.prepare(feedback, self.tools)
        rendered = chat.dialect.render(self._history, self.tools, self.repairs)
        so_far = self._rendered + self._reply_text
        if has_calls and not rendered.startswith(so_far):
            so_far = self._up_to_end_of_calls(rendered) or so_far
        if rendered.startswith(so_far):
            closing_and_feedback = chat.encode_continuation(rendered[len(so_far) :])
            context = self.context + chat.without_stop(self._reply) + closing_and_feedback
        else:
            context = self._encode_anew(rendered)
        self.kept = shared_prefix(self.context + self._reply, context)
        self.context, self._rendered = context, rendered

    def succeed(self, earlier: "Conversation", feedback: Sequence[Mapping[str, Any]]) -> None:
        """Makes this the context of the turn after `earlier`'s last, which it need not extend.

        `messages` stays the record of all that was said, of which the policy now reads only part.
        """
        self.messages = [*earlier.messages, *(as_message(dict(message)) for message in feedback)]
        self.kept = shared_prefix(earlier.context + earlier._reply, self.context)

    def _encode_anew(self, rendered: str) -> list[int]:
        """The ids of a text that does not continue the text so far."""
        return self.chat.encode(rendered)

    def _up_to_end_of_calls(self, rendered: str) -> str | None:
        """The text up to the end of the last calls, if the template has only reformatted them."""
        dialect = self.chat.dialect
        stop_token = dialect.tool_use(bool(self.tools)).stop_token
        if not (stop_token and rendered.startswith(self._rendered)):
            return None
        respelled, stop, _ = rendered.removeprefix(self._rendered).partition(stop_token)
        closer = dialect.reasoning.closer
        keeps_thought = respelled.rpartition(closer)[:2] == self._reply_text.rpartition(closer)[:2]
        return self._rendered + respelled if stop and keeps_thought else None


def _ends_in_thought(message: LogMessage) -> bool:
    """Whether a written reply stops before its reasoning was closed."""
    thought, content = reasoning_and_content(message)
    if thought:
        is_cut_off = message.get("finish_reason") == "length"
        return is_cut_off and not content and "tool_calls" not in message
    return content.lstrip().startswith(THINK) and THINK_END not in content
