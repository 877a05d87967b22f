"""What a chat template can do with tools, their calls and their results."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from driftline.core.logs import LogMessage
from driftline.core.records import THINK, ToolSchema, split_reasoning
from driftline.models.dialects import call_formats, probes
from driftline.models.dialects.call_formats import CallFormat
from driftline.models.dialects.endings import Endings
from driftline.models.dialects.probes import ANSWER, ARGUMENTS, NAME, RESULT, VALUE, Template, said
from driftline.models.dialects.reasoning import Reasoning

_LONG_ID = "call_0123456789abcdef"


@dataclass(frozen=True)
class ToolUse:
    has_tool_role: bool
    """It renders a `tool` message even where no `tool_calls` came before."""
    format: CallFormat | None = None
    """None where it renders no call that can be read back. The fields below then mean nothing."""
    stop_token: str = ""
    """What ends a turn that makes calls."""
    lists_tools: bool = False
    shows_results: bool = False
    takes_text_arguments: bool = False
    takes_parallel_calls: bool = False
    takes_any_id: bool = False
    words: Literal["before", "as_reasoning", "after", "dropped"] = "before"
    """Where it puts the content of a message that has calls."""

    @classmethod
    def probe(
        cls,
        template: Template,
        tools: Sequence[ToolSchema],
        reasoning: Reasoning,
        endings: Endings,
        declared: Mapping[str, Any],
    ) -> "ToolUse":
        """`tools` is empty, or holds the probe's own. Some templates differ between the two."""
        render = partial(probes.after_question, template, tools=tools)
        for as_text in (False, True):
            one, two = probes.calling(1, as_text), probes.calling(2, as_text)
            answered = render(one, *_results(one), prompt=True)
            stop = endings.after_calls(render(one), answered)
            body = partial(_body, render, reasoning, endings, stop)
            if VALUE not in body(one):
                continue
            visible = partial(_visible, reasoning, lambda section: NAME in section)
            forms = call_formats.candidates(visible(body(one)), visible(body(two)), declared, stop)
            reads = partial(_reads, reasoning)
            if form := next((form for form in forms if reads(form, body(one), 1)), None):
                with_id = probes.calling(1, as_text, first_id=_LONG_ID)
                found = cls(
                    has_tool_role=_has_tool_role(template, tools),
                    format=form,
                    stop_token=stop,
                    lists_tools=probes.PURPOSE in probes.attempt(template, tools=tools),
                    shows_results=RESULT in answered,
                    takes_text_arguments=as_text,
                    takes_parallel_calls=reads(form, body(two), 2),
                    takes_any_id=bool(render(with_id, *_results(with_id))),
                )
                return found._with_place_of_words(reasoning, render(one | {"content": ANSWER}))
        return cls(_has_tool_role(template, ()))

    def _with_place_of_words(self, reasoning: Reasoning, rendered: str) -> "ToolUse":
        before, shown, after = rendered.partition(ANSWER)
        if not shown or VALUE not in after:
            return replace(self, words="after" if shown else "dropped")
        return replace(self, words="as_reasoning" if reasoning.is_open_in(before) else "before")


def _results(message: LogMessage) -> list[LogMessage]:
    about = ({"name": NAME, "tool_call_id": call["id"]} for call in message["tool_calls"])
    return [said("tool", RESULT) | fields for fields in about]


def _body(
    render: Callable[..., str], reasoning: Reasoning, endings: Endings, stop: str, reply: LogMessage
) -> str:
    header = render(prompt=True)
    header, finished = header.removesuffix(reasoning.prefill(header)), render(reply)
    return endings.without(finished[len(header) :], stop) if finished.startswith(header) else ""


def _visible(reasoning: Reasoning, is_call: Callable[[str], object], body: str) -> str:
    return split_reasoning(reasoning.to_common(body, is_call).removeprefix(THINK))[1]


def _reads(reasoning: Reasoning, form: CallFormat, body: str, count: int) -> bool:
    with suppress(ValueError):
        visible = _visible(reasoning, form.is_begun_in, body)
        words, calls = form.parse(visible, [probes.TOOL])
        return not words.strip() and calls == [{"name": NAME, "arguments": ARGUMENTS}] * count
    return False


def _has_tool_role(template: Template, tools: Sequence[ToolSchema]) -> bool:
    roles = ("assistant", "tool", "tool", "assistant", "tool")
    dialogue = [said(role, f"probe-{i}-text") for i, role in enumerate(roles)]
    render = partial(probes.attempt, template, tools=tools)
    rendered = render(*dialogue, prompt=True)
    # Some leave out the header of the next reply, on the view that the last one goes on.
    lacks_header = rendered == render(*dialogue) and render(prompt=True) != render()
    return all(message["content"] in rendered for message in dialogue) and not lacks_header
