"""Adapts a dialogue to what a chat template accepts, working around what it does not support.

Input messages are in the common form, except that tool calls are in a separate `calls` field.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import count

from driftline.core import exact_json
from driftline.core.logs import Call, LogMessage, call_id, tagged
from driftline.core.records import THINK, THINK_END, ToolSchema, split_reasoning
from driftline.models.dialects.probes import said
from driftline.models.dialects.reasoning import Reasoning
from driftline.models.dialects.tool_use import ToolUse

TAGGED_EXAMPLE = tagged({"name": "its name", "arguments": {"an argument": "its value"}})


class Repair(StrEnum):
    """A workaround for something that a template lacks. The value is what `check` prints."""

    RESULTS_AS_USER = (
        "The chat template drops or refuses tool messages here, so a tool's output is rendered as "
        "a user message inside <tool_response> tags."
    )
    TAGGED_CALLS = (
        "The chat template teaches no tool call that Driftline can read, so calls are JSON inside "
        "<tool_call> tags, and the first user message lists any tools and asks for that."
    )
    TOOLS_IN_PROMPT = (
        "The chat template writes calls but does not list tools, so the first user message does."
    )
    BROKEN_ARGUMENTS = (
        "A call whose arguments are no JSON object is written as text, inside <tool_call> tags."
    )
    ONE_CALL_A_TURN = (
        "The chat template takes one call a turn, so parallel calls are written one after another, "
        "each with its result. Only the first carries loss."
    )
    WORDS_DROPPED = "The chat template leaves out what a reply says beside its calls."
    WORDS_FIRST = (
        "The chat template puts what a reply says beside its calls after their results. It is "
        "trained before the calls, and is lost where the template rewrites the history."
    )
    WORDS_AS_REASONING = (
        "The chat template takes reasoning or words beside a call but not both, so the words are "
        "added to the reasoning."
    )
    ASSUMED_MARKERS = (
        "The chat template has no markers for reasoning, so it is written inside <think> tags."
    )
    THINKING_TURNED_ON = (
        "The chat template's prompt turns reasoning off, and a reply has some, so its prompt is "
        "left without the empty thought. Turn reasoning on in policy.template_args."
    )
    USERS_JOINED = "The chat template insists that roles alternate, so user messages are joined."


@dataclass
class TemplateAdapter:
    """Adapts the messages of one dialogue, and adds each workaround that it used to `repairs`."""

    reasoning: Reasoning
    use: ToolUse
    repairs: set[Repair]
    _fresh_ids: Iterator[str] = field(default_factory=lambda: map(call_id, count()))

    def messages(self, messages: Sequence[LogMessage]) -> list[LogMessage]:
        starts = [i for i, message in enumerate(messages) if message["role"] != "tool" or not i]
        adapted: list[LogMessage] = []
        for start, end in zip(starts, [*starts[1:], len(messages)], strict=True):
            adapted += self._exchange(messages[start], messages[start + 1 : end])
        return adapted

    def writes_natively(self, calls: Sequence[Call]) -> bool:
        is_whole = all(isinstance(call["arguments"], dict) for call in calls)
        return bool(calls and self.use.format and is_whole)

    def _exchange(self, message: LogMessage, results: Sequence[LogMessage]) -> Iterator[LogMessage]:
        """Adapts one message and the tool results that follow it."""
        calls = message.get("calls", ())
        if self.writes_natively(calls):
            yield from self._native(message["content"], calls, results)
            return
        if calls:
            self.repairs.add(Repair.BROKEN_ARGUMENTS if self.use.format else Repair.TAGGED_CALLS)
        if message["role"] == "assistant":
            written = (tagged({key: call[key] for key in ("name", "arguments")}) for call in calls)
            yield self.reasoning.message("\n".join(filter(None, (message["content"], *written))))
        else:
            yield said(message["role"], message["content"])
        outputs = [said("tool", result["content"]) for result in results]
        yield from outputs if self.use.has_tool_role else self._as_user_message(outputs)

    def _native(
        self, content: str, calls: Sequence[Call], results: Sequence[LogMessage]
    ) -> Iterator[LogMessage]:
        listed = list(map(self._call, calls))
        outputs: list[list[LogMessage]] = [[] for _ in calls]
        ids = [call.get("id") for call in calls]
        for place, result in enumerate(results):
            given = result.get("tool_call_id")
            is_named = given and ids.count(given) == 1
            index = ids.index(given) if is_named else min(place, len(calls) - 1)
            about = {"name": calls[index]["name"], "tool_call_id": listed[index]["id"]}
            outputs[index].append(said("tool", result["content"]) | about)
        turns = [(listed, [output for answers in outputs for output in answers])]
        if len(calls) > 1 and not self.use.takes_parallel_calls:
            self.repairs.add(Repair.ONE_CALL_A_TURN)
            turns = [([call], answers) for call, answers in zip(listed, outputs, strict=True)]
        for number, (own, answers) in enumerate(turns):
            words = "" if number else self._content_beside_calls(content)
            yield self.reasoning.message(words) | {"tool_calls": own}
            yield from answers if self.use.shows_results else self._as_user_message(answers)

    def _content_beside_calls(self, content: str) -> str:
        thought, words, _ = split_reasoning(content)
        if self.reasoning.key is None and self.reasoning.closing == THINK_END:
            return words  # the template has closed the thought itself, as DeepSeek V3.1's does
        if not words.strip() or self.use.content_position == "before":
            return content
        if self.use.content_position != "as_reasoning":
            is_dropped = self.use.content_position == "dropped"
            self.repairs.add(Repair.WORDS_DROPPED if is_dropped else Repair.WORDS_FIRST)
            return thought
        if not (inside := thought.removeprefix(THINK).removesuffix(THINK_END).strip()):
            return words
        self.repairs.add(Repair.WORDS_AS_REASONING)
        return self.reasoning.wrap(f"{inside}\n\n{words}")

    def _call(self, call: Call) -> dict[str, object]:
        arguments = call["arguments"]
        if self.use.takes_text_arguments:
            logged = call.get("logged")
            is_text = logged and isinstance(logged, str)
            arguments = logged if is_text else exact_json.dumps(arguments)
        own_id = call.get("id") if self.use.takes_any_id else None
        function = {"name": call["name"], "arguments": arguments}
        return {"type": "function", "id": own_id or next(self._fresh_ids), "function": function}

    def _as_user_message(self, outputs: Sequence[LogMessage]) -> list[LogMessage]:
        """Puts all tool results in one user message, since some templates need alternation."""
        if not outputs:
            return []
        self.repairs.add(Repair.RESULTS_AS_USER)
        blocks = (f"<tool_response>\n{output['content']}\n</tool_response>" for output in outputs)
        return [said("user", "\n".join(blocks))]


def describe_tools(tools: Sequence[ToolSchema], example: str) -> str:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return f"You can call these tools:\n{listed}\n\nTo call one, reply with:\n{example}"


def with_descriptions(tool: ToolSchema) -> ToolSchema:
    """Fills in empty descriptions, for templates that fail on a tool or parameter without one."""
    function = tool["function"]
    parameters = function.get("parameters") or {}
    described = {k: {"description": ""} | v for k, v in parameters.get("properties", {}).items()}
    filled = {"parameters": {"type": "object"} | parameters | {"properties": described}}
    return tool | {"function": {"description": ""} | function | filled}


def with_users_joined(messages: Sequence[LogMessage]) -> list[LogMessage]:
    joined: list[LogMessage] = []
    for message in messages:
        if joined and joined[-1]["role"] == message["role"] == "user":
            message = said("user", f"{joined.pop()['content']}\n\n{message['content']}")
        joined.append(message)
    return joined
