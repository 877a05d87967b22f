"""One dialogue as it grows, in token ids.

Sampled ids are never re-encoded where the chat template only appends. Where it rewrites history,
the context is what deployment would render.
"""

import copy
from collections.abc import Sequence
from typing import Any, Self

from driftline.models.chat import OPEN_THOUGHT, Chat
from driftline.records import Message, ToolSchema, shared_prefix


class Conversation:
    """`context` holds the ids that the next reply is sampled after."""

    def __init__(
        self, chat: Chat, opening: Sequence[Message], tools: Sequence[ToolSchema] = ()
    ) -> None:
        self.chat, self._tools = chat, tools
        self.messages = list(opening)
        self._disguised = [self._disguise(message) for message in opening]
        self._rendered = chat.render(self._disguised, tools)
        self.context = chat.encode(self._rendered)
        self.kept = 0
        """How many ids of `context` are shared with the previous context and reply."""
        self._reply: list[int] = []
        self._reply_text = ""

    def copy(self) -> Self:
        other = copy.copy(self)  # the lists of ids are replaced, and never changed
        other.messages, other._disguised = list(self.messages), list(self._disguised)
        return other

    def write(self, reply: str, calls: Sequence[dict[str, Any]] = ()) -> list[int]:
        """Takes a written reply, and gives the ids that the policy would sample for it."""
        chat = self.chat
        parts = [chat.disguise(reply), chat.write_calls(calls, self._tools) if calls else ""]
        content = "\n".join(filter(None, parts))
        opened = OPEN_THOUGHT.search(self._rendered)
        if "</think>" not in reply:
            self._reply_text = chat.plain_reply_start + content
        elif opened:
            self._reply_text = content.removeprefix("<think>").lstrip()
            content = opened[0] + self._reply_text
        else:
            self._reply_text = content
        self._reply = [*chat.encode_continuation(self._reply_text), chat.end_of_turn]
        self.messages.append(Message(role="assistant", content=reply))
        self._disguised.append(Message(role="assistant", content=content))
        return self._reply

    def begin_with(self, lead: str) -> list[int]:
        """The ids that start a reply with these words, without any reasoning before them."""
        return self.chat.encode_continuation(self.chat.plain_reply_start + lead) if lead else []

    def add_reply(self, ids: Sequence[int]) -> str:
        """Takes the sampled ids and returns their text, without the stop token."""
        self._reply = list(ids)
        text = self.chat.decode(self._without_stop())
        self._reply_text = self.chat.disguise(text, except_ids=self._without_stop())
        # An opening tag that the template supplied is part of the message, though not sampled.
        opened = OPEN_THOUGHT.search(self._rendered)
        opening = opened[0] if opened else ""
        self.messages.append(Message(role="assistant", content=opening + text))
        self._disguised.append(Message(role="assistant", content=opening + self._reply_text))
        return text

    def add_feedback(self, feedback: Sequence[Message]) -> None:
        """Takes the environment's answer to the last reply, and moves `context` on."""
        self.messages += feedback
        self._disguised += map(self._disguise, feedback)
        so_far = self._rendered + self._reply_text
        self._rendered = self.chat.render(self._disguised, self._tools)
        if self._rendered.startswith(so_far):
            closing_and_feedback = self.chat.encode_continuation(self._rendered[len(so_far) :])
            context = self.context + self._without_stop() + closing_and_feedback
        else:
            context = self.chat.encode(self._rendered)
        self.kept = shared_prefix(self.context + self._reply, context)
        self.context = context

    def _without_stop(self) -> list[int]:
        stopped = self._reply and self._reply[-1] in self.chat.stop_ids
        return self._reply[:-1] if stopped else self._reply

    def _disguise(self, message: Message) -> Message:
        return Message(role=message["role"], content=self.chat.disguise(message["content"]))
