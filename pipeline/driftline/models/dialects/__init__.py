"""A model's dialect: how its chat template writes reasoning, tool calls and the end of a turn.

A dialect is detected by rendering probe messages, never from the model's name. The rest of
Driftline sees replies in one common form: `<think>…</think>`, the answer, and a `<tool_call>` block
of JSON for each call.
"""
