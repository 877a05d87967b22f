"""An agent on the `openai` client, which finds the policy through $OPENAI_BASE_URL."""

import json
import operator
import sys
from typing import Any

from openai import OpenAI

OPERATIONS = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS: Any = [
    {"type": "function", "function": {"name": n, "parameters": NUMBERS}} for n in OPERATIONS
]


def result_of(name: str, arguments: str) -> str:
    try:
        given = json.loads(arguments)
        return str(OPERATIONS[name](int(given["a"]), int(given["b"])))
    except (KeyError, TypeError, ValueError) as error:  # the policy's mistake, for it to read
        return f"Error: {error!r}"


task, client = json.load(sys.stdin), OpenAI()
messages: list[Any] = [{"role": "user", "content": task["prompt"]}]
while True:
    answer = client.chat.completions.create(model="policy", messages=messages, tools=TOOLS)
    messages.append(reply := answer.choices[0].message)
    if not reply.tool_calls:
        break
    for call in reply.tool_calls:
        result = result_of(call.function.name, call.function.arguments)
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

is_right = task["answer"] in (reply.content or "").replace(",", "")
client.post("/reward", body={"reward": float(is_right)}, cast_to=object)
