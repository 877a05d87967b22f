"""One dialogue as each producer logs it: a thought, a call, its result and the answer."""

import json

SYSTEM, ASKED, THOUGHT, RESULT, ANSWER = "Be brief.", "Is it wet?", "Ask.", '{"rain": 2}', "Yes."
ARGUMENTS = {"town": "Zürich"}
SCHEMA = {"type": "object", "properties": {"town": {"type": "string"}}}
FLAT = {"name": "weather", "description": "Today's."}
TOOL = {"type": "function", "function": FLAT | {"parameters": SCHEMA}}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def chat(is_cut):
    call = {"id": "c", "function": {"name": "weather", "arguments": json.dumps(ARGUMENTS)}}
    messages = [
        said("system", SYSTEM),
        said("user", ASKED),
        said("assistant", None, reasoning_content=THOUGHT, tool_calls=[call]),
        said("tool", RESULT, tool_call_id="c"),
    ]
    choice = {"message": said("assistant", ANSWER), "finish_reason": "length" if is_cut else "stop"}
    return {"messages": messages, "tools": [TOOL]}, {"id": "chatcmpl-1", "choices": [choice]}


def responses(is_cut):
    items = [
        said("user", [{"type": "input_text", "text": ASKED}], type="message"),
        {
            "type": "reasoning",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": THOUGHT}],
        },
        {
            "type": "function_call",
            "call_id": "c",
            "name": "weather",
            "arguments": json.dumps(ARGUMENTS),
        },
        {"type": "function_call_output", "call_id": "c", "output": RESULT},
    ]
    output = [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "A SUMMARY"}]},
        said("assistant", [{"type": "output_text", "text": ANSWER}], type="message"),
    ]
    tools = [{"type": "function", **FLAT, "parameters": SCHEMA}]
    status = "incomplete" if is_cut else "completed"
    return {"instructions": SYSTEM, "input": items, "tools": tools}, {
        "output": output,
        "status": status,
    }


def anthropic(is_cut):
    use = {"type": "tool_use", "id": "c", "name": "weather", "input": ARGUMENTS}
    result = {
        "type": "tool_result",
        "tool_use_id": "c",
        "content": [{"type": "text", "text": RESULT}],
    }
    request = {
        "system": [{"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}}],
        "tools": [FLAT | {"input_schema": SCHEMA}],
        "messages": [
            said("user", [{"type": "text", "text": ASKED}]),
            said("assistant", [{"type": "thinking", "thinking": THOUGHT, "signature": "s"}, use]),
            said("user", [result]),
        ],
    }
    content = [{"type": "redacted_thinking", "data": "A SUMMARY"}, {"type": "text", "text": ANSWER}]
    return request, said("assistant", content, stop_reason="max_tokens" if is_cut else "end_turn")


def gemini(is_cut, spell=str):
    call = {spell("functionCall"): {"name": "weather", "args": ARGUMENTS}}
    result = {spell("functionResponse"): {"name": "weather", "response": json.loads(RESULT)}}
    schema = {"type": "OBJECT", "properties": {"town": {"type": "STRING"}}}
    request = {
        spell("systemInstruction"): {"parts": [{"text": SYSTEM}]},
        "tools": [{spell("functionDeclarations"): [FLAT | {"parameters": schema}]}],
        "contents": [
            {"role": "user", "parts": [{"text": ASKED}]},
            {"role": "model", "parts": [{"text": THOUGHT, "thought": True}, call]},
            {"role": "user", "parts": [result]},
        ],
    }
    content = {"role": "model", "parts": [{"text": ANSWER}]}
    ending = {spell("finishReason"): "MAX_TOKENS" if is_cut else "STOP"}
    return request, {"candidates": [{"content": content} | ending]}


def gemini_in_snake_case(is_cut):
    return gemini(is_cut, lambda name: "".join(f"_{c.lower()}" if c.isupper() else c for c in name))


def _span(is_cut):
    def message(role, *parts):
        return {"role": role, "parts": list(parts)}

    call = {"type": "tool_call", "id": "c", "name": "weather", "arguments": ARGUMENTS}
    reply = message("assistant", {"type": "text", "content": ANSWER})
    return {
        "gen_ai.system_instructions": [{"type": "text", "content": SYSTEM}],
        "gen_ai.tool.definitions": [{"type": "function", **FLAT, "parameters": SCHEMA}],
        "gen_ai.input.messages": [
            message("user", {"type": "text", "content": ASKED}),
            message("assistant", {"type": "reasoning", "content": THOUGHT}, call),
            message("tool", {"type": "tool_call_response", "id": "c", "response": RESULT}),
        ],
        "gen_ai.output.messages": [reply | {"finish_reason": "length" if is_cut else "stop"}],
    }


def otlp(is_cut):
    pairs = [{"key": k, "value": {"stringValue": json.dumps(v)}} for k, v in _span(is_cut).items()]
    spans = [{"name": "GET /", "attributes": []}, {"name": "chat", "attributes": pairs}]
    return {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}


def inspect(is_cut):
    call = {"id": "c", "function": "weather", "arguments": ARGUMENTS, "type": "function"}
    hidden = {"type": "reasoning", "reasoning": "A SUMMARY", "redacted": True}
    reply = said("assistant", [hidden, {"type": "text", "text": ANSWER}])
    choice = {"message": reply, "stop_reason": "model_length" if is_cut else "stop"}
    return {
        "id": 1,
        "epoch": 1,
        "input": ASKED,
        "messages": [
            said("system", "attachment://a"),
            said("user", ASKED, source="input"),
            said("assistant", [{"type": "reasoning", "reasoning": THOUGHT}], tool_calls=[call]),
            said("tool", RESULT, tool_call_id="c", function="weather"),
            reply,
        ],
        "output": {"choices": [choice]},
        "events": [{"event": "model", "tools": [FLAT | {"parameters": SCHEMA}]}],
        "attachments": {"a": SYSTEM},
        "scores": {"match": {"value": "C"}},
    }


def swift(is_cut):
    messages = [
        said("system", SYSTEM),
        said("user", ASKED),
        said("assistant", "", reasoning_content=THOUGHT),
        said("tool_call", json.dumps({"name": "weather", "arguments": ARGUMENTS})),
        said("tool_response", RESULT),
        said("assistant", ANSWER, finish_reason="length" if is_cut else "stop"),
    ]
    return {"messages": messages, "tools": json.dumps([TOOL])}


def swe_agent(is_cut):
    request, _ = chat(is_cut)
    history = [*request["messages"][:3], said("tool", RESULT, tool_call_ids=["c"])]
    history.append(said("assistant", ANSWER, stop_reason="max_tokens" if is_cut else None))
    return {"trajectory": [{"action": "weather"}], "history": history, "tools": [TOOL]}


def _flat(make):
    return lambda is_cut: (pair := make(is_cut))[0] | pair[1]


def _wrapped(make):
    return lambda is_cut: dict(zip(("request", "response"), make(is_cut), strict=True))


def _batch(is_cut):
    request, response = chat(is_cut)
    return {"custom_id": "a", "body": request, "response": {"status_code": 200, "body": response}}


_APIS = (chat, responses, anthropic, gemini, gemini_in_snake_case)
REQUESTS = {
    **{make.__name__: _flat(make) for make in _APIS},
    **{f"{make.__name__}, wrapped": _wrapped(make) for make in _APIS},
    "batch": _batch,
    "span": lambda is_cut: {"attributes": _span(is_cut)},
    "flat span": _span,
}
"""Rows of one request, in which only the last reply is a turn."""
DIALOGUES = {make.__name__: make for make in (inspect, swift, swe_agent)}
