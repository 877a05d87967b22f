"""Writes a sampled turn as OpenAI's API would send it, whole or as a stream."""

from collections.abc import Iterator
from typing import Any

from driftline.core import exact_json
from driftline.core.logs import LogMessage
from driftline.core.records import (
    Turn,
    split_reasoning,
    without_reasoning,
    without_thought_tags,
)
from driftline.models.tool_calls import split_calls


def as_openai_message(turn: Turn, *, has_tools: bool) -> LogMessage:
    """A call that cannot be read, or was cut off, stays the text that it was."""
    thought, _, unclosed = split_reasoning(turn.reply)
    message: LogMessage = {"role": "assistant", "content": without_reasoning(turn.reply).strip()}
    if reasoning := without_thought_tags(thought + unclosed).strip():
        message["reasoning_content"] = reasoning
    text, calls = split_calls(turn.reply)
    if calls and has_tools and not turn.cut_off:
        message["content"] = without_reasoning(text).strip() or None
        message["tool_calls"] = [
            {
                "id": f"call_{turn.turn}_{number}",
                "type": "function",
                "function": call | {"arguments": exact_json.dumps(call["arguments"])},
            }
            for number, call in enumerate(calls)
        ]
    return message


def completion(request: dict[str, Any], message: LogMessage, turn: Turn) -> dict[str, Any]:
    choice = {"index": 0, "message": message, "finish_reason": _finish_reason(message, turn)}
    return _head(request, turn, "chat.completion") | {"choices": [choice], "usage": _usage(turn)}


def chunks(request: dict[str, Any], message: LogMessage, turn: Turn) -> Iterator[dict[str, Any]]:
    """The reply is complete before the stream starts, so it comes in one piece."""
    head, delta = _head(request, turn, "chat.completion.chunk"), dict(message)
    if calls := message.get("tool_calls"):
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
    for piece, reason in ((delta, None), ({}, _finish_reason(message, turn))):
        yield head | {"choices": [{"index": 0, "delta": piece, "finish_reason": reason}]}
    if (request.get("stream_options") or {}).get("include_usage"):
        yield head | {"choices": [], "usage": _usage(turn)}


def _head(request: dict[str, Any], turn: Turn, kind: str) -> dict[str, Any]:
    """It has no time in it, since an agent that is replayed must be told the same."""
    model = request.get("model") or "policy"
    return {"id": f"chatcmpl-{turn.turn}", "object": kind, "created": 0, "model": model}


def _finish_reason(message: LogMessage, turn: Turn) -> str:
    return "length" if turn.cut_off else "tool_calls" if "tool_calls" in message else "stop"


def _usage(turn: Turn) -> dict[str, int]:
    total, sampled = turn.length_with_context, len(turn.token_ids)
    return {"prompt_tokens": total - sampled, "completion_tokens": sampled, "total_tokens": total}
