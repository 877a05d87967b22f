"""Detects how a chat template renders tool schemas, tool calls and tool results."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from driftline.core.logs import LogMessage
from driftline.core.records import THINK, ToolSchema, split_reasoning
from driftline.models.dialects import call_formats, probes
from driftline.models.dialects.call_formats import CallFormat
from driftline.models.dialects.endings import Endings
from driftline.models.dialects.probes import ANSWER, ARGUMENTS, NAME, RESULT, VALUE, Template, said
from driftline.models.dialects.reasoning import Reasoning

ContentPosition = Literal["before", "as_reasoning", "after", "dropped"]
_LONG_ID = "call_0123456789abcdef"


@dataclass(frozen=True)
class ToolUse:
    has_tool_role: bool
    """Whether the template renders a `tool` message even when no `tool_calls` precede it."""
    format: CallFormat | None = None
    """None if the template renders no call that we can parse. The fields below are then unused."""
    stop_token: str = ""
    """The token that ends a turn with tool calls."""
    lists_tools: bool = False
    shows_results: bool = False
    takes_text_arguments: bool = False
    takes_parallel_calls: bool = False
    takes_any_id: bool = False
    content_position: ContentPosition = "before"
    """Where the template puts a message's content, relative to its tool calls."""

    @classmethod
    def probe(
        cls,
        template: Template,
        tools: Sequence[ToolSchema],
        reasoning: Reasoning,
        endings: Endings,
        declared: Mapping[str, Any],
    ) -> "ToolUse":
        """`tools` is empty or `[probes.TOOL]`. Some templates render calls differently in each."""
        render = partial(probes.after_question, template, tools=tools)
        header = reasoning.without_prefill(render(prompt=True))
        for as_text in (False, True):
            one, two = probes.call_message(1, as_text), probes.call_message(2, as_text)
            answered = render(one, *_results(one), prompt=True)
            stop = endings.after_calls(render(one), answered)
            one_call, two_calls = (
                endings.strip_stop(text[len(header) :], stop) if text.startswith(header) else ""
                for text in (render(one), render(two))
            )
            if VALUE not in one_call:
                continue
            visible = partial(_visible, reasoning, lambda section: NAME in section)
            forms = call_formats.candidates(visible(one_call), visible(two_calls), declared, stop)
            if form := next((f for f in forms if _parses(reasoning, f, one_call, 1)), None):
                with_id = probes.call_message(1, as_text, first_id=_LONG_ID)
                return cls(
                    has_tool_role=_has_tool_role(template, tools),
                    format=form,
                    stop_token=stop,
                    lists_tools=probes.PURPOSE in probes.try_render(template, tools=tools),
                    shows_results=RESULT in answered,
                    takes_text_arguments=as_text,
                    takes_parallel_calls=_parses(reasoning, form, two_calls, 2),
                    takes_any_id=bool(render(with_id, *_results(with_id))),
                    content_position=_position(reasoning, render(one | {"content": ANSWER})),
                )
        return cls(_has_tool_role(template, ()))


def _position(reasoning: Reasoning, rendered: str) -> ContentPosition:
    before, shown, after = rendered.partition(ANSWER)
    if not shown or VALUE not in after:
        return "after" if shown else "dropped"
    return "as_reasoning" if reasoning.is_open_in(before) else "before"


def _results(message: LogMessage) -> list[LogMessage]:
    about = ({"name": NAME, "tool_call_id": call["id"]} for call in message["tool_calls"])
    return [said("tool", RESULT) | fields for fields in about]


def _visible(reasoning: Reasoning, is_call: Callable[[str], object], body: str) -> str:
    return split_reasoning(reasoning.to_common(body, is_call).removeprefix(THINK))[1]


def _parses(reasoning: Reasoning, form: CallFormat, body: str, count: int) -> bool:
    with suppress(ValueError):
        visible = _visible(reasoning, form.is_begun_in, body)
        words, calls = form.parse(visible, [probes.TOOL])
        return not words.strip() and calls == [{"name": NAME, "arguments": ARGUMENTS}] * count
    return False


def _has_tool_role(template: Template, tools: Sequence[ToolSchema]) -> bool:
    roles = ("assistant", "tool", "tool", "assistant", "tool")
    dialogue = probes.numbered(roles)
    render = partial(probes.try_render, template, tools=tools)
    rendered = render(*dialogue, prompt=True)
    # Some leave out the header of the next reply, on the view that the last one goes on.
    lacks_header = rendered == render(*dialogue) and render(prompt=True) != render()
    return all(message["content"] in rendered for message in dialogue) and not lacks_header
