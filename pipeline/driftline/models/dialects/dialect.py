"""One model's dialect: rendering dialogues, and writing and reading single replies."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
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
)
from driftline.models.dialects import probes, rendering
from driftline.models.dialects.call_formats import HERMES, CallFormat
from driftline.models.dialects.control_tokens import ControlTokens
from driftline.models.dialects.endings import Endings
from driftline.models.dialects.probes import QUESTION, Template, said
from driftline.models.dialects.reading import Reader, Reading
from driftline.models.dialects.reasoning import Reasoning
from driftline.models.dialects.rendering import Repair, TemplateAdapter
from driftline.models.dialects.tool_use import ToolUse
from driftline.models.tool_calls import read_calls, text_before_calls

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
        """A written message, in OpenAI's form or the common one, as `render` takes it."""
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
            with suppress(ValueError):  # an example or a demonstration has its calls in its text
                calls = [{"name": c.name, "arguments": c.arguments} for c in read_calls(content)]
                content = text_before_calls(content) if calls else content
        if thought:
            escaped = partial(with_tags_escaped, tags=THOUGHT_TAGS)
            content = self.reasoning.around(escaped(thought)) + escaped(content)
        elif not self.reasoning.is_verbatim:
            content = self._with_thought_tidied(content)
        return dict(self._tokens.disguise(said("assistant", content) | {"calls": calls}))

    def render(
        self,
        messages: Sequence[LogMessage],
        tools: Sequence[ToolSchema],
        repairs: set[Repair],
        *,
        prompt: bool = True,
    ) -> str:
        """Of prepared messages. With `prompt`, it is the text that the next reply follows."""
        involved = tools or any(m["role"] == "tool" or m.get("calls") for m in messages)
        use = self.tool_use(bool(tools)) if involved else ToolUse(has_tool_role=False)
        adapted = TemplateAdapter(self.reasoning, use, repairs).messages(messages)
        tools = self._tokens.disguise(tools)
        if tools and not use.lists_tools:
            repairs.add(Repair.TOOLS_IN_PROMPT if use.format else Repair.TAGGED_CALLS)
            example = self._example() if use.format else rendering.TAGGED_EXAMPLE
            preface = rendering.describe_tools(tools, example)
            prefaced = with_preface(cast(list[Message], adapted), preface)
            adapted, tools = cast(list[LogMessage], prefaced), ()
        return self._first_accepted(adapted, tools, repairs, prompt)

    def write(
        self, prompt: str, reply: LogMessage, tools: Sequence[ToolSchema], repairs: set[Repair]
    ) -> tuple[str, str]:
        """The prompt and the text, without its stop token, by which a model would give a reply."""
        reasoning = self.reasoning
        thought, answer, unclosed = split_reasoning(reply["content"])
        inside = reasoning.in_own_markers(thought.replace(THINK, "").replace(THINK_END, "")).strip()
        if inside and not reasoning.is_known:
            repairs.add(Repair.ASSUMED_MARKERS)
        text = self._alone(reply, tools, repairs)
        is_read = reasoning.key or reasoning.is_verbatim
        is_shown = not inside or (is_read and inside in text.rpartition(reasoning.closer)[0])
        if not is_shown:  # the template drops even the last reply's thought
            rest = self._alone(reply | {"content": answer.lstrip() + unclosed}, tools, repairs)
            own = reasoning.in_own_markers(thought + answer.removesuffix(answer.lstrip()))
            text = own + reasoning.without_empty_thought(rest)
        prefill, is_open = reasoning.prefill(prompt), reasoning.is_open_in(prompt)
        if self._usual_prefill and not (
            prefill or inside
        ):  # the model's turn goes on, after a result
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
    ) -> Reading:
        """Of sampled text from `decode_disguised`. Without a `stop_token`, it was cut off."""
        if (closing := self.endings.before_stop) and closing in text:
            text = text.rstrip().removesuffix(closing)
        form = self._own_format(tools) if tools else None
        after_calls = self.tool_use(True).stop_token if form else ""
        awaits_result = self.endings.stop_token != stop_token == after_calls
        reader = Reader(
            self.reasoning, self._tokens, form, tools, stop_token is None, awaits_result
        )
        return reader.read(text, prompt)

    def stop_token(
        self, reply: LogMessage, tools: Sequence[ToolSchema], next_role: str | None
    ) -> str:
        """What a written reply ends with, or "" if the template does not say."""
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
        """The format of calls, unless it is the common one."""
        form = self.tool_use(bool(tools)).format
        return None if form is HERMES else form

    def _with_thought_tidied(self, content: str) -> str:
        head, closed, answer = content.partition(THINK_END)
        is_first = head.lstrip().startswith(THINK)
        if is_first or (closed and THINK not in head):  # a prompt may have supplied the opening
            content, thought = answer.lstrip(), head.strip().removeprefix(THINK).strip()
        else:
            thought = ""
        escaped = partial(with_tags_escaped, tags=THOUGHT_TAGS)
        return (self.reasoning.around(escaped(thought)) if thought else "") + escaped(content)

    def _alone(self, reply: LogMessage, tools: Sequence[ToolSchema], repairs: set[Repair]) -> str:
        """What the template writes for a last reply, from the end of its header to its stop."""
        calls = reply.get("calls", ())
        use = self.tool_use(bool(tools)) if calls else ToolUse(has_tool_role=False)
        question, tools = said("user", QUESTION), [probes.TOOL] if calls and tools else []
        adapter = TemplateAdapter(self.reasoning, use, repairs)
        first = adapter.messages([reply])[0]  # any further calls follow in turns of their own
        tools = tools if use.lists_tools else []
        header = self._prompts[bool(tools)]
        header = header.removesuffix(self.reasoning.prefill(header))
        rendered = self._first_accepted([question, first], tools, repairs, prompt=False)
        rendered = rendered.partition(QUESTION)[2]
        if not rendered.startswith(header):  # its prompt and its replies disagree
            header = probes.after_question(self._template, said("assistant", probes.ANSWER))
            header = header.partition(probes.ANSWER)[0]
        is_native = adapter.writes_natively(calls)
        text = self.endings.without(rendered.removeprefix(header), use.stop_token * is_native)
        if is_native and use.format and use.words == "after":
            start = use.format.start_in(text)
            text = text[:start] + split_reasoning(reply["content"])[1].strip() + text[start:]
        return text

    def _example(self) -> str:
        call = {"name": "its_name", "arguments": {"an_argument": "its value"}}
        written = self._alone(said("assistant", "") | {"calls": [call]}, [probes.TOOL], set())
        return self.reasoning.without_empty_thought(written).strip()

    def _first_accepted(
        self,
        messages: list[LogMessage],
        tools: Sequence[ToolSchema],
        repairs: set[Repair],
        prompt: bool,
    ) -> str:
        try:
            return self._template(messages, tools, prompt)
        except BadInputError:
            for mended, its_tools in self._mended(messages, tools):
                with suppress(BadInputError):
                    text = self._template(mended, its_tools, prompt)
                    repairs |= {Repair.USERS_JOINED} if len(mended) < len(messages) else set()
                    return text.replace(_NOTHING, "")
            raise

    def _mended(
        self, messages: list[LogMessage], tools: Sequence[ToolSchema]
    ) -> Iterator[tuple[list[LogMessage], Sequence[ToolSchema]]]:
        """Ever more changed versions of a dialogue that the template has refused."""
        messages = [
            m if m["content"] or "tool_calls" in m else m | {"content": _NOTHING} for m in messages
        ]
        yield messages, tools
        yield (messages := rendering.with_users_joined(messages)), tools
        yield messages, (tools := list(map(rendering.with_descriptions, tools)))
        # A model may have sampled a token, such as an image's, that no reply is allowed to hold.
        yield [self._tokens.disguise(m) if m["role"] == "assistant" else m for m in messages], tools
