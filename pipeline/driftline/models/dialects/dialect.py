"""Converts between the common form and one model's own format, for dialogues and replies."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, cast

from driftline.core.errors import BadInputError
from driftline.core.logs import LogMessage, as_message, calls_of, reasoning_and_content
from driftline.core.records import (
    THINK,
    THINK_END,
    THOUGHT_TAGS,
    Message,
    ToolSchema,
    split_reasoning,
    with_preface,
    with_tags_escaped,
    without_thought_tags,
)
from driftline.models.dialects import probes, rendering
from driftline.models.dialects.call_formats import HERMES, CallFormat
from driftline.models.dialects.control_tokens import ControlTokens
from driftline.models.dialects.endings import Endings
from driftline.models.dialects.probes import QUESTION, Template, said
from driftline.models.dialects.reading import ParsedReply, ReplyParser
from driftline.models.dialects.reasoning import Reasoning
from driftline.models.dialects.rendering import Repair, TemplateAdapter
from driftline.models.dialects.tool_use import ToolUse
from driftline.models.tool_calls import split_calls

_NOTHING = "\ufdd1"
"""A noncharacter that stands in for empty content, which some templates refuse."""


class Dialect:
    def __init__(
        self,
        template: Template,
        source: str,
        tokens: ControlTokens,
        stop_tokens: Collection[str],
        declared: Mapping[str, Any],
    ) -> None:
        """`declared` holds the fields of the tokenizer's own response template, if it has one."""
        self._template, self._tokens = template, tokens
        self.reasoning = Reasoning.probe(template, source, declared)
        self.endings = Endings.probe(template, self.reasoning, tokens.ids, stop_tokens)
        self._prompts = {
            bool(tools): probes.after_question(template, tools=tools, prompt=True)
            for tools in ([], [probes.TOOL])
        }
        self._usual_prefill = self.reasoning.prefill(self._prompts[False])

        @cache
        def tool_use(has_tools: bool) -> ToolUse:
            tools = [probes.TOOL] if has_tools else []
            return ToolUse.probe(template, tools, self.reasoning, self.endings, declared)

        self.tool_use = tool_use

    def prepare(
        self, message: Mapping[str, Any], tools: Sequence[ToolSchema], next_role: str | None = None
    ) -> LogMessage:
        """Converts a message in OpenAI's form or the common form into what `render` takes."""
        given = dict(message)
        if given["role"] != "assistant":
            prepared = {**as_message(given), "tool_call_id": given.get("tool_call_id")}
            return dict(self._tokens.disguise(prepared))
        thought, content = reasoning_and_content(given)
        calls = [
            call | {"id": logged.get("id"), "logged": logged["function"].get("arguments")}
            for call, logged in zip(calls_of(given), given.get("tool_calls", ()), strict=True)
        ]
        if not calls and next_role == "tool" and self._own_format(tools):
            content, calls = split_calls(content)  # an example has its calls in its text
        if thought or not self.reasoning.is_verbatim:
            parts = (thought, content) if thought else _split_leading_thought(content)
            thought, answer = (with_tags_escaped(part, THOUGHT_TAGS) for part in parts)
            content = (self.reasoning.wrap(thought) if thought else "") + answer
        return dict(self._tokens.disguise(said("assistant", content) | {"calls": calls}))

    def render(
        self,
        messages: Sequence[LogMessage],
        tools: Sequence[ToolSchema],
        repairs: set[Repair],
        *,
        prompt: bool = True,
    ) -> str:
        """Renders prepared messages. With `prompt`, the text ends with the generation prompt."""
        involved = tools or any(m["role"] == "tool" or m.get("calls") for m in messages)
        use = self.tool_use(bool(tools)) if involved else ToolUse(has_tool_role=False)
        adapted = TemplateAdapter(self.reasoning, use, repairs).messages(messages)
        tools = self._tokens.disguise(tools)
        if tools and not use.lists_tools:
            repairs.add(Repair.TOOLS_IN_PROMPT if use.format else Repair.TAGGED_CALLS)
            example = self._example_call() if use.format else rendering.TAGGED_EXAMPLE
            preface = rendering.describe_tools(tools, example)
            prefaced = with_preface(cast(list[Message], adapted), preface)
            adapted, tools = cast(list[LogMessage], prefaced), ()
        return self._render_or_repair(adapted, tools, repairs, prompt)

    def write(
        self, prompt: str, reply: LogMessage, tools: Sequence[ToolSchema], repairs: set[Repair]
    ) -> tuple[str, str]:
        """Turns a logged reply into the (prompt, completion) that the model would have seen."""
        reasoning = self.reasoning
        thought, answer, unclosed = split_reasoning(reply["content"])
        inside = reasoning.in_own_markers(without_thought_tags(thought)).strip()
        if inside and not reasoning.is_known:
            repairs.add(Repair.ASSUMED_MARKERS)
        text = self._render_reply(reply, tools, repairs)
        is_read = reasoning.key or reasoning.is_verbatim
        is_shown = not inside or (is_read and inside in text.rpartition(reasoning.closer)[0])
        if not is_shown:  # the template drops even the last reply's thought
            answer_only = reply | {"content": answer.lstrip() + unclosed}
            rest = self._render_reply(answer_only, tools, repairs)
            own = reasoning.in_own_markers(thought + answer.removesuffix(answer.lstrip()))
            text = own + reasoning.without_empty_thought(rest)
        prefill, is_open = reasoning.prefill(prompt), reasoning.is_open_in(prompt)
        if self._usual_prefill and not (prefill or inside):  # its turn goes on after a tool result
            return prompt, reasoning.without_empty_thought(text)
        if is_open and (inside or unclosed):
            return prompt, text.lstrip().removeprefix(reasoning.opener).lstrip()
        if text.startswith(prefill):
            return prompt, text.removeprefix(prefill)
        if not inside:
            closing = reasoning.closing.lstrip() if is_open else ""
            return prompt, closing + reasoning.without_empty_thought(text)
        repairs.add(Repair.THINKING_TURNED_ON)
        opening = "" if is_shown else reasoning.opening  # which the template would have supplied
        return prompt.removesuffix(prefill) + opening, text.removeprefix(opening)

    def read(
        self, text: str, prompt: str, tools: Sequence[ToolSchema] = (), stop_token: str | None = ""
    ) -> ParsedReply:
        """Parses text from `decode_disguised`. `stop_token` is None if the reply was cut off."""
        if (closing := self.endings.before_stop) and closing in text:
            text = text.rstrip().removesuffix(closing)
        form = self._own_format(tools) if tools else None
        after_calls = self.tool_use(True).stop_token if form else ""
        awaits_result = self.endings.stop_token != stop_token == after_calls
        is_cut_off = stop_token is None
        parser = ReplyParser(self.reasoning, self._tokens, form, tools, is_cut_off, awaits_result)
        return parser.parse(text, prompt)

    def stop_token(
        self, reply: LogMessage, tools: Sequence[ToolSchema], next_role: str | None
    ) -> str:
        """The stop token for a logged reply, or "" if the template shows none."""
        if not reply.get("calls") and (next_role != "tool" or self.endings.text.strip()):
            return self.endings.stop_token
        use = self.tool_use(bool(tools))
        is_native = TemplateAdapter(self.reasoning, use, set()).writes_natively(reply["calls"])
        ends_on_role = not self.endings.text.strip() and use.has_tool_role
        return (use.stop_token if is_native or ends_on_role else "") or self.endings.stop_token

    def __str__(self) -> str:
        reasoning, use = self.reasoning, self.tool_use(True)
        markers = f"reasoning in {reasoning.opener}…{reasoning.closer}"
        parts = [
            markers if reasoning.is_known else "no reasoning markers",
            f"calls as {use.format.name}" if use.format else "no calls of its own",
        ]
        if stops := list(dict.fromkeys(filter(None, (self.endings.stop_token, use.stop_token)))):
            parts.append(f"turns end with {' or '.join(stops)}")
        return "; ".join(parts)

    def _own_format(self, tools: Sequence[ToolSchema]) -> CallFormat | None:
        """The model's format for tool calls, or None if it has none or uses the common form's."""
        form = self.tool_use(bool(tools)).format
        return None if form is HERMES else form

    def _render_reply(
        self, reply: LogMessage, tools: Sequence[ToolSchema], repairs: set[Repair]
    ) -> str:
        """Renders one reply as a dialogue's last, without its role header and stop token."""
        calls = reply.get("calls", ())
        use = self.tool_use(bool(tools)) if calls else ToolUse(has_tool_role=False)
        question, tools = said("user", QUESTION), [probes.TOOL] if calls and tools else []
        adapter = TemplateAdapter(self.reasoning, use, repairs)
        first = adapter.messages([reply])[0]  # any further calls follow in turns of their own
        tools = tools if use.lists_tools else []
        header = self.reasoning.without_prefill(self._prompts[bool(tools)])
        rendered = self._render_or_repair([question, first], tools, repairs, prompt=False)
        rendered = rendered.partition(QUESTION)[2]
        if not rendered.startswith(header):  # the generation prompt is not a reply's header
            header = probes.before_answer(self._template)
        is_native = adapter.writes_natively(calls)
        text = self.endings.strip_stop(rendered.removeprefix(header), use.stop_token * is_native)
        if is_native and use.format and use.content_position == "after":
            start = use.format.start_in(text)
            text = text[:start] + split_reasoning(reply["content"])[1].strip() + text[start:]
        return text

    def _example_call(self) -> str:
        call = {"name": "its_name", "arguments": {"an_argument": "its value"}}
        reply = said("assistant", "") | {"calls": [call]}
        written = self._render_reply(reply, [probes.TOOL], set())
        return self.reasoning.without_empty_thought(written).strip()

    def _render_or_repair(
        self,
        messages: list[LogMessage],
        tools: Sequence[ToolSchema],
        repairs: set[Repair],
        prompt: bool,
    ) -> str:
        try:
            return self._template(messages, tools, prompt)
        except BadInputError:
            for changed, its_tools in self._fallbacks(messages, tools):
                with suppress(BadInputError):
                    text = self._template(changed, its_tools, prompt)
                    repairs |= {Repair.USERS_JOINED} if len(changed) < len(messages) else set()
                    return text.replace(_NOTHING, "")
            raise

    def _fallbacks(
        self, messages: list[LogMessage], tools: Sequence[ToolSchema]
    ) -> Iterator[tuple[list[LogMessage], Sequence[ToolSchema]]]:
        """Yields versions of a dialogue that the template refused, the least changed first."""
        messages = [
            m if m["content"] or "tool_calls" in m else m | {"content": _NOTHING} for m in messages
        ]
        yield messages, tools
        yield (messages := rendering.with_users_joined(messages)), tools
        yield messages, (tools := list(map(rendering.with_descriptions, tools)))
        # A model may have sampled a token, such as an image's, that no reply is allowed to hold.
        yield [self._tokens.disguise(m) if m["role"] == "assistant" else m for m in messages], tools


def _split_leading_thought(content: str) -> tuple[str, str]:
    head, closed, answer = content.partition(THINK_END)
    # The opening tag may be missing, since a prompt may have supplied it.
    if head.lstrip().startswith(THINK) or (closed and THINK not in head):
        return head.strip().removeprefix(THINK).strip(), answer.lstrip()
    return "", content
