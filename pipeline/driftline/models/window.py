"""Tokenises a long logged dialogue in linear time, by showing the template only a window of it.

A chat template renders whole dialogues, so rendering one for each of its turns is quadratic.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from driftline.core.logs import LogMessage
from driftline.models.conversation import Conversation

WINDOW = 8
"""The replies between two cuts of the window."""
_KEPT = 3
"""The latest replies, which a cut leaves in the window."""


class NeedsHistoryError(Exception):
    """The template rewrites earlier text, or writes a message by what lies outside the window."""


class WindowedConversation(Conversation):
    """Continues a conversation with logged replies, for as long as the template only appends.

    The window holds the opening and the latest exchanges, each a reply with its feedback. It also
    holds the first exchanges of each kind, as many as the template could count: one may write the
    first call differently, or add a reminder after every tenth, and the window must see it do so.
    `context` grows in place, and is not to be trusted before `verify` has passed.
    """

    def __init__(self, start: Conversation) -> None:
        vars(self).update(vars(start.copy()))
        self.context, self.repairs = list(start.context), set(start.repairs)
        self._opening = list(self._history)
        self._exchanges: list[list[LogMessage]] = []
        self._kinds: Counter[object] = Counter()
        self._first: list[int] = []
        self._texts = [self._rendered]

    def add_feedback(self, feedback: Sequence[Mapping[str, Any]]) -> None:
        context, length, start = self.context, len(self._rendered), len(self._history) - 1
        self.context = []  # so that only the new ids are copied and compared
        super().add_feedback(feedback)
        self.kept += len(context)
        context += self.context
        self.context = context
        self._texts.append(self._rendered[length:])
        exchange = self._history[start:]
        kind = frozenset(message["role"] for message in exchange), bool(exchange[0]["calls"])
        self._kinds[kind] += 1
        if self._kinds[kind] <= max(1, self.chat.largest_number):
            self._first.append(len(self._exchanges))
        self._exchanges.append(exchange)
        if len(self._exchanges) % WINDOW == 0:
            self._cut()

    def verify(self) -> None:
        """Raises NeedsHistoryError unless the windows' texts add up to the whole dialogue's."""
        whole = [*self._opening, *chain(*self._exchanges)]
        if self.chat.dialect.render(whole, self.tools, self.repairs) != "".join(self._texts):
            raise NeedsHistoryError

    def _cut(self) -> None:
        count = len(self._exchanges)
        shown = sorted({*self._first, *range(count - _KEPT, count)})
        self._history = [*self._opening, *chain(*(self._exchanges[place] for place in shown))]
        self._rendered = self.chat.dialect.render(self._history, self.tools, self.repairs)

    def _encode_anew(self, rendered: str) -> list[int]:
        raise NeedsHistoryError
