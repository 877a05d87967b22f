"""Getting tools and their output through any chat template.

Many templates raise on a `tool` message, drop it without a word, or ignore the list of tools. Each
is tried with a probe, and what it cannot render is written into user messages.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from driftline.logs import tagged
from driftline.models.tool_calls import read_calls
from driftline.records import Message, ToolSchema, with_preface

Template = Callable[..., str]
"""Renders messages, and takes `tools` and `add_generation_prompt`."""

_QUESTION = {"role": "user", "content": "probe-question"}
_DESCRIPTION = """You can call these tools:
{tools}

To call one, reply with:
<tool_call>
{{"name": "its name", "arguments": {{"an argument": "its value"}}}}
</tool_call>"""


@dataclass(frozen=True)
class ToolRendering:
    tools: Sequence[ToolSchema]
    has_native_calls: bool
    """Whether the template describes tools itself, and in a call format that we can read."""
    has_tool_role: bool

    @classmethod
    def probe(cls, template: Template, tools: Sequence[ToolSchema]) -> "ToolRendering":
        native = _teaches_readable_calls(template)
        return cls(tools, native, _shows_tool_messages(template, tools if native else ()))

    def write_calls(self, template: Template, calls: Sequence[dict[str, Any]]) -> str:
        """`calls` hold a `name` and `arguments` each."""
        if self.has_native_calls and all(isinstance(call["arguments"], dict) for call in calls):
            # Some templates take one call in a message.
            written = [_written(template, calls)]
            written = written if all(written) else [_written(template, [call]) for call in calls]
            if all(written):
                return "\n".join(written)
        return "\n".join(map(tagged, calls))

    def render(self, template: Template, messages: Sequence[Message]) -> str:
        if not self.has_tool_role:
            messages = _as_user_messages(messages)
        if self.tools and not self.has_native_calls:
            listed = "\n".join(json.dumps(t["function"], ensure_ascii=False) for t in self.tools)
            messages = with_preface(messages, _DESCRIPTION.format(tools=listed))
        return template(messages, tools=self.tools if self.has_native_calls else ())


def _as_user_messages(messages: Sequence[Message]) -> list[Message]:
    """Adjacent outputs share a message, since some templates insist that roles alternate."""
    result: list[Message] = []
    for is_output, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_output:
            outputs = (f"<tool_response>\n{m['content']}\n</tool_response>" for m in run)
            result.append(Message(role="user", content="\n".join(outputs)))
        else:
            result += run
    return result


def _shows_tool_messages(template: Template, tools: Sequence[ToolSchema]) -> bool:
    # A call stays in its message as the text that was sampled, and never as `tool_calls`.
    roles = ("user", "assistant", "tool", "tool", "assistant", "tool")
    probe = [Message(role=role, content=f"probe-{i}-text") for i, role in enumerate(roles)]
    rendered = _attempt(template, probe, tools=tools)
    # Some leave out the header of the next reply, on the view that the last one goes on.
    unprompted = _attempt(template, probe, tools=tools, add_generation_prompt=False)
    return all(message["content"] in rendered for message in probe) and rendered != unprompted


def _teaches_readable_calls(template: Template) -> bool:
    call = {"name": "probe_tool", "arguments": {"text": "probe-value"}}
    parameters = {"type": "object", "properties": {"text": {"type": "string", "description": "A"}}}
    function = {"name": "probe_tool", "description": "probe-purpose", "parameters": parameters}
    tools = [{"type": "function", "function": function}]
    if "probe-purpose" not in _attempt(template, [_QUESTION], tools=tools):
        return False
    try:
        found = read_calls(_written(template, [call]))
    except ValueError:
        return False
    return [{"name": one.name, "arguments": one.arguments} for one in found] == [call]


def _written(template: Template, calls: Sequence[dict[str, Any]]) -> str:
    """The template's text for a reply that only makes these calls, or "" if it refuses them."""
    listed = [
        {"type": "function", "id": f"call{number:05d}", "function": call}
        for number, call in enumerate(calls)
    ]
    plain, called = (
        _attempt(
            template, [_QUESTION, {"role": "assistant"} | reply], add_generation_prompt=False
        ).partition(_QUESTION["content"])[2]
        for reply in ({"content": "probe-reply"}, {"content": "", "tool_calls": listed})
    )
    # What the template writes around a plain reply is not part of a call.
    before, _, after = plain.partition("probe-reply")
    return called.removesuffix(after).removeprefix(before).strip()


def _attempt(template: Template, messages: Sequence[Any], **options: Any) -> str:
    try:
        return template(messages, **options)
    except Exception:  # a template can raise anything, and here that is the answer
        return ""
