# The tools of an MCP server, which is started for each trajectory. Needs driftline[mcp].
name: mcp
policy: {model: ibm-granite/granite-4.0-350m}
tasks:
  source: {generator: "till.py:tasks"}
  holdout: 0.25
  validation: 0
sample:
  environment:
    kind: mcp
    command: [python, till.py]    # or, after `python till.py 8000`, url: http://127.0.0.1:8000/mcp
    max_turns: 4
  per_task: 2
  max_tokens: 96
train: {method: mdpo}
