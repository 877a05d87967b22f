"""OpenAI's chat completions: the request's `messages`, and a reply in each of its `choices`."""

from typing import Any

from driftline.sources.formats.base import Fields, Format, Notes, ended, exchange


class Chat(Format):
    row_keys = ("choices",)

    def row(self, fields: Fields, notes: Notes) -> dict[str, Any] | None:
        choices = list(map(Fields, fields.list("choices")))
        if not choices or fields["response"] or not all(one["message"] for one in choices):
            return None  # such as the options of a multiple-choice question
        fields.take("choices", "messages")
        request = fields.list("messages")
        replies = [ended(choice["message"], choice) for choice in choices]
        if request and len(replies) == 1 and _said(request[-1]) == _said(replies[0]):
            return {"messages": [*request[:-1], ended(request[-1], choices[0])]}
        return exchange(request, [[reply] for reply in replies])


def _said(message: Any) -> tuple[Any, ...]:
    """Tells whether the logger has already added the reply to the request's messages."""
    fields = Fields(message)
    return fields["role"], fields["content"] or None, fields["tool_calls"] or None
